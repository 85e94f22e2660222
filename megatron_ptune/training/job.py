"""`train`: the quick checks, then the run, in this process or in ranks that it starts."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from megatron_ptune.backbones.backbone import open_backbone
from megatron_ptune.config.checks import check_batch_ramp, settle_tasks
from megatron_ptune.config.loading import ConfigSource, load_settings, to_yaml
from megatron_ptune.config.schema import Config
from megatron_ptune.console import is_first_rank
from megatron_ptune.errors import PtuneError, RunInterruptedError, UserError
from megatron_ptune.parallel.layout import launched_ranks
from megatron_ptune.parallel.signals import handling_stop_signals
from megatron_ptune.parallel.slurm import adopt_slurm_rank
from megatron_ptune.storage.archive import Archive
from megatron_ptune.storage.run_folder import FolderTakenError, RunFolder
from megatron_ptune.training.restore import restore
from megatron_ptune.training.stopping import StopRequests


def train(config: ConfigSource, overrides: Sequence[str] = (), *, restart: bool = False) -> Path:
    """Tune the prompts that a YAML file or a mapping describes, and return the archive's path.

    `overrides` are `key=value` strings. A run that is already in the folder is resumed, or with
    `restart` set aside. A mistake in the config or the data raises UserError; a signal or the time
    limit raises RunInterruptedError, after a checkpoint is saved.
    """
    adopt_slurm_rank()
    settings, restored = read_config(config, overrides)
    stop, folder = StopRequests(settings.trainer.max_time), RunFolder(settings.run_folder)
    # A mistake that reaches us from started ranks has been recorded, or left alone, by them.
    recorded: tuple[type[PtuneError], ...] = (RunInterruptedError, FolderTakenError)
    try:
        with handling_stop_signals(stop.receive):
            backbone = open_backbone(settings)
            # These imports take seconds, so they wait until the checks have passed.
            if launched_ranks() is None and backbone.layout.world_size > 1:
                recorded += (UserError,)
                _train_in_local_ranks(settings, restart)
            else:
                from megatron_ptune.training.run import Run

                Run(settings, backbone, restored).execute(stop, restart=restart)
    except PtuneError as error:
        if is_first_rank() and not isinstance(error, recorded):
            folder.correct_status(str(error))
        raise
    return folder.archive


def read_config(
    source: ConfigSource, overrides: Sequence[str] = ()
) -> tuple[Config, Archive | None]:
    """The checked config, and the archive that its `model.restore_path` names."""
    config = load_settings(Config, source, overrides)
    restored = restore(config)
    settle_tasks(config.model)
    check_batch_ramp(config.model)
    return config, restored


def _train_in_local_ranks(config: Config, restart: bool) -> None:
    from megatron_ptune.parallel.launcher import run_local_ranks

    assert config.trainer.devices is not None
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        file.write(to_yaml(config))
        file.flush()
        arguments = ["train", "--config", file.name, *(["--restart"] if restart else [])]
        run_local_ranks(config.trainer.devices, arguments)
