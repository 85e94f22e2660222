"""A training job: what can be checked without the backbone, the data or the ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import ConfigSource, to_yaml
from megatron_ptune.planning.config_reading import read_config
from megatron_ptune.planning.placement import kernel_request
from megatron_ptune.planning.restore import read_restored, restored_model
from megatron_ptune.planning.splits import token_cache_for
from megatron_ptune.planning.task_lists import complete_task_lists
from megatron_ptune.specs.execution import KernelRequest
from megatron_ptune.specs.external import ExternalEncoder
from megatron_ptune.speech import open_encoder
from megatron_ptune.storage.archive import Archive


@dataclass(frozen=True)
class Job:
    config: Config
    """With what the archive supplies, and with the lists of tasks complete."""
    restored: Archive | None
    """The archive that `model.restore_path` names."""
    config_for_ranks: str
    """YAML from which `read_job` gives this job again."""
    written_rows: Mapping[str, str] = field(default_factory=dict)
    """Files of questions, by task. They stay out of the config, since they follow from it."""

    @property
    def run_folder(self) -> str:
        return self.config.run_folder

    @property
    def cache_folder(self) -> Path:
        return token_cache_for(self.config.model.data).folder

    @property
    def kernels(self) -> KernelRequest:
        return kernel_request(self.config.model, self.config.trainer)

    @property
    def external_encoder(self) -> ExternalEncoder:
        return open_encoder(self.config.model.speech_encoder, self.cache_folder)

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
