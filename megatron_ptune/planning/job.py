"""A training job: what can be checked without the backbone, the data or the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import ConfigSource, to_yaml
from megatron_ptune.planning.config_reading import read_config
from megatron_ptune.planning.restore import read_restored, restored_model
from megatron_ptune.planning.task_lists import complete_task_lists
from megatron_ptune.storage.archive import Archive


@dataclass(frozen=True)
class Job:
    config: Config
    """With what the archive supplies, and with the lists of tasks complete."""
    restored: Archive | None
    """The archive that `model.restore_path` names."""
    config_for_ranks: str
    """YAML from which `read_job` gives this job again."""

    @property
    def run_folder(self) -> str:
        return self.config.run_folder

    @property
    def max_seconds(self) -> float | None:
        return self.config.trainer.max_time

    @property
    def may_resume(self) -> bool:
        return self.config.exp_manager.resume_if_exists


def read_job(source: ConfigSource, overrides: Sequence[str] = ()) -> Job:
    config = read_config(source, overrides)
    restored = read_restored(config)
    model = config.model if restored is None else restored_model(config.model, restored)
    as_given = to_yaml(config.model_dump(mode="json", exclude_unset=True))
    return Job(config.with_values({"model": complete_task_lists(model)}), restored, as_given)
