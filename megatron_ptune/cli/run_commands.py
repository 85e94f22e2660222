"""`ptune init`, `download`, `check`, `train` and `sweep`."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from megatron_ptune import api
from megatron_ptune.cli.output import print_result
from megatron_ptune.cli.overrides import overrides_in
from megatron_ptune.cli.starter import write_starter
from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.yaml_io import as_override
from megatron_ptune.model.loading.download import download_backbone
from megatron_ptune.training.auto.config_writing import choose_config
from megatron_ptune.training.auto.continuing import continuing_config
from megatron_ptune.training.auto.method_choice import method_overrides
from megatron_ptune.training.check.preview import preview
from megatron_ptune.utils.logs import get_logger, printable

logger = get_logger(__name__)


def init(options: Namespace) -> None:
    """Run `ptune init`."""
    written = write_starter(Path(options.folder), slurm=options.slurm)
    config = shlex.quote(str(Path(options.folder, "config.yaml")))
    names = ", ".join(path.name for path in written)
    logger.info(f"wrote {names}. Next:\n  ptune train --config {config}")


def download(options: Namespace) -> None:
    """Run `ptune download`."""
    folder = download_backbone(options.model, options.revision)
    print_result(str(folder.require("config.json").parent))


def check(options: Namespace) -> None:
    """Run `ptune check`."""
    config, overrides, sections = options.config, overrides_in(options), []
    overrides = [*method_overrides(options.method), *overrides]
    if options.output is not None:
        overrides.append(as_override("exp_manager.explicit_log_dir", options.output))
    if config is None:
        rows, teacher = (options.data, options.target, options.inputs), options.teacher_prompt_file
        resumed = None if options.output is None else Path(options.output).expanduser()
        if options.parent is None:
            chosen = choose_config(
                *rows, overrides, teacher, resumed=resumed, reward=options.reward
            )
        else:
            chosen = continuing_config(
                options.parent, options.data, overrides, None, options.reward
            )
        config, overrides, sections = as_literal(chosen.settings), [], [chosen.description]
    sections.append(preview(config, overrides, options.rows))
    print_result(printable("\n\n".join(sections)))


def train(options: Namespace) -> None:
    """Run `ptune train`."""
    api.train(options.config, options.overrides, **_training_keywords(options))


def sweep(options: Namespace) -> None:
    """Run `ptune sweep`."""
    api.sweep(options.config, options.overrides, **_training_keywords(options))


def _training_keywords(options: Namespace) -> dict[str, Any]:
    keys = ("restart", "backbone", "data", "target", "inputs", "method", "output", "parent")
    return {key: getattr(options, key) for key in (*keys, "teacher_prompt_file", "reward")}
