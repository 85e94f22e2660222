"""Starting a run whose config is sound: in this process, or in ranks that it starts."""

import tempfile
from pathlib import Path

from megatron_ptune.backbones.backbone import open_backbone
from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import to_yaml
from megatron_ptune.parallel.layout import launched_ranks
from megatron_ptune.parallel.signals import handling_stop_signals
from megatron_ptune.storage.archive import Archive
from megatron_ptune.storage.run_folder import FolderTakenError, RunFolder
from megatron_ptune.training.stopping import StopRequests
from megatron_ptune.utils.errors import PtuneError, RunInterruptedError, UserError
from megatron_ptune.utils.logs import is_first_rank


def start_run(settings: Config, restored: Archive | None, *, restart: bool) -> Path:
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


def _train_in_local_ranks(config: Config, restart: bool) -> None:
    from megatron_ptune.parallel.launcher import run_local_ranks

    assert config.trainer.devices is not None
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        file.write(to_yaml(config))
        file.flush()
        arguments = ["train", "--config", file.name, *(["--restart"] if restart else [])]
        run_local_ranks(config.trainer.devices, arguments)
