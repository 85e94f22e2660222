"""`train`: the quick checks, then the run, in this process or in ranks that it starts."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from megatron_ptune.backbones.backbone import open_backbone
from megatron_ptune.config.checks import check_batch_ramp, settle_tasks
from megatron_ptune.config.loading import ConfigSource, load_settings, to_yaml
from megatron_ptune.config.schema import Config
from megatron_ptune.parallel.layout import launched_ranks
from megatron_ptune.storage.run_folder import RunFolder


def train(config: ConfigSource, overrides: Sequence[str] = ()) -> Path:
    """Tune the prompts that a YAML file or a mapping describes, and return the archive's path.

    `overrides` are `key=value` strings. A mistake in the config or the data raises UserError.
    """
    settings = load_settings(Config, config, overrides)
    settle_tasks(settings.model)
    check_batch_ramp(settings.model)
    backbone = open_backbone(settings)

    # These imports take seconds, so they wait until the checks have passed.
    if launched_ranks() is None and backbone.layout.world_size > 1:
        from megatron_ptune.parallel.launcher import run_local_ranks

        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
            file.write(to_yaml(settings))
            file.flush()
            run_local_ranks(backbone.layout.world_size, ["train", "--config", file.name])
    else:
        from megatron_ptune.training.loop import run_on_this_rank

        run_on_this_rank(settings, backbone)
    return RunFolder(settings.run_folder).archive
