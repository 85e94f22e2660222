"""`train`. A mistake in the config is reported before anything slow is imported."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import ConfigSource, load_settings
from megatron_ptune.parallel.slurm import adopt_slurm_rank
from megatron_ptune.planning.ineffective import check_batch_ramp, settle_tasks

if TYPE_CHECKING:
    from megatron_ptune.storage.archive import Archive


def train(config: ConfigSource, overrides: Sequence[str] = (), *, restart: bool = False) -> Path:
    """Tune the prompts that a YAML file or a mapping describes, and return the archive's path.

    `overrides` are `key=value` strings. A run that is already in the folder is resumed, or with
    `restart` set aside. A mistake in the config or the data raises UserError; a signal or the time
    limit raises RunInterruptedError, after a checkpoint is saved.
    """
    adopt_slurm_rank()
    settings, restored = read_config(config, overrides)
    from megatron_ptune.training.launch import start_run

    return start_run(settings, restored, restart=restart)


def read_config(
    source: ConfigSource, overrides: Sequence[str] = ()
) -> tuple[Config, "Archive | None"]:
    """The checked config, and the archive that its `model.restore_path` names."""
    config = load_settings(Config, source, overrides)
    from megatron_ptune.planning.restore import restore

    restored = restore(config)
    settle_tasks(config.model)
    check_batch_ramp(config.model)
    return config, restored
