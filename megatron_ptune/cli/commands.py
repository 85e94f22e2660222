"""What each command calls. Results go to standard output; imports wait until they are needed."""

import json
import logging
import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import megatron_ptune
from megatron_ptune.parallel.signals import handling_stop_signals
from megatron_ptune.utils.errors import RunInterruptedError, UserError, counted
from megatron_ptune.utils.logs import is_first_rank, printable

if TYPE_CHECKING:
    from megatron_ptune.api import TunedModel
    from megatron_ptune.planning.model_plan import Source

logger = logging.getLogger(__name__)


def init(options: Namespace) -> None:
    from megatron_ptune.cli.starter import write_starter

    written = write_starter(Path(options.folder), slurm=options.slurm)
    config = shlex.quote(str(Path(options.folder, "config.yaml")))
    logger.info(
        f"wrote {', '.join(path.name for path in written)}. Next:\n  ptune train --config {config}"
    )


def download(options: Namespace) -> None:
    from megatron_ptune.backbones.download import download_backbone

    folder = download_backbone(options.model, options.revision)
    _result(str(folder.require("config.json").parent))


def train(options: Namespace) -> None:
    megatron_ptune.train(options.config, _config_overrides(options), restart=options.restart)


def check(options: Namespace) -> None:
    from megatron_ptune.planning.preview import preview

    _result(printable(preview(options.config, _config_overrides(options), options.rows)))


def predict(options: Namespace) -> None:
    from megatron_ptune.inference.prediction_files import check_output
    from megatron_ptune.planning.model_plan import open_tuned

    overrides = all_overrides(options)
    if options.config is not None and not (options.words or options.output):
        archive, files, output, overrides = _from_predict_config(options)
        check_output(Path(output).expanduser(), [options.config])
    elif options.config is None and len(options.words) > 1 and options.output:
        archive, files, output = options.words[0], options.words[1:], options.output
    else:
        raise UserError("Give ARCHIVE DATA --output FILE, or else --config FILE.")

    def job(model: "TunedModel") -> None:
        rows = model.predict(files, output, task=options.task)
        logger.info(f"wrote {counted(rows, 'line')} to {output}")

    _run(open_tuned(archive, overrides), options, job)


def evaluate(options: Namespace) -> None:
    from megatron_ptune.planning.model_plan import open_tuned, open_untuned
    from megatron_ptune.utils.text_files import with_nulls

    files, overrides = list(options.words), all_overrides(options)
    if len(files) < (2 if options.config is None else 1):
        raise UserError("Give ARCHIVE DATA, or for the untuned baseline --config FILE DATA.")
    if options.config is None:
        source = open_tuned(files.pop(0), overrides)
    else:
        source = open_untuned(options.config, overrides)

    def job(model: "TunedModel") -> None:
        _result(json.dumps(with_nulls(model.evaluate(files, task=options.task))))

    _run(source, options, job)


def generate(options: Namespace) -> None:
    from megatron_ptune.planning.model_plan import open_bare, open_tuned

    inputs, overrides = list(options.words), all_overrides(options)
    names_an_archive = inputs and (inputs[0].endswith(".ptune") or os.path.lexists(inputs[0]))
    if options.backbone is not None and not names_an_archive:
        source = open_bare(overrides)
    elif inputs:
        source = open_tuned(inputs.pop(0), overrides)
    else:
        raise UserError("Give an ARCHIVE, or --backbone for plain prompts.")

    def job(model: "TunedModel") -> None:
        for batch in [inputs] if inputs else _typed_batches(model):
            rows = [_row_or_text(text) for text in batch if text.strip()]
            results = iter(model.generate(rows, task=options.task, plain=options.plain))
            for text in batch:
                if not text.strip():
                    _result("")  # so that the lines in and out stay aligned
                elif options.json:
                    _result(json.dumps(asdict(next(results))))
                else:
                    _result(printable(next(results).one_line()))

    _run(source, options, job)


def _run(source: "Source", options: Namespace, job: Callable[["TunedModel"], None]) -> None:
    """Do the job here, or start the ranks that `trainer.devices` asks for on the same command."""
    from megatron_ptune.parallel.layout import launched_ranks

    def stop(*_: object) -> None:
        raise RunInterruptedError("Stopped by a signal. No output file was changed.")

    with handling_stop_signals(stop):
        if launched_ranks() is None and source.backbone.layout.world_size > 1:
            from megatron_ptune.parallel.launcher import run_local_ranks

            run_local_ranks(source.backbone.layout.world_size, options.arguments)
        else:
            from megatron_ptune.api import TunedModel

            job(TunedModel(source))


def _from_predict_config(options: Namespace) -> tuple[str, list[str], str, list[str]]:
    from megatron_ptune.config.inference import PredictConfig
    from megatron_ptune.config.yaml_io import as_override, backbone_override, load_settings
    from megatron_ptune.planning.model_plan import backbones_own_layout

    config = load_settings(PredictConfig, options.config, options.overrides)
    if unread := config.without_effect():
        logger.warning(f"These have no effect here: {', '.join(unread)}.")
    overrides = [as_override(key, value) for key, value in config.overrides().items()]
    overrides += backbone_override(options.backbone)
    overrides += backbones_own_layout(config, overrides)
    return config.virtual_prompt_model_file, config.files, config.pred_file_path, overrides


def _typed_batches(model: "TunedModel") -> Iterator[list[str]]:
    """Standard input, which the first rank reads: a line at a time from a person, else at once."""
    everyone = model.answerer.world.everyone

    def read() -> list[str]:
        lines = [sys.stdin.readline()] if sys.stdin.isatty() else sys.stdin.readlines()
        return [line.removeprefix("\ufeff").rstrip("\r\n") for line in lines if line]

    while lines := everyone.broadcast_object(read() if is_first_rank() else []):
        yield lines


def _row_or_text(text: str) -> Any:
    from megatron_ptune.data.readers.json_rows import parse_row
    from megatron_ptune.data.records import BadRowError

    try:
        return parse_row(text) if re.match(r'\s*\{\s*"', text) else text
    except BadRowError as problem:
        raise UserError(f"{text[:60]!r} {problem}") from None


def _config_overrides(options: Namespace) -> list[str]:
    if options.words:
        raise UserError(f"{options.words[0]!r} is not an override, such as trainer.max_steps=300.")
    return all_overrides(options)


def all_overrides(options: Namespace) -> list[str]:
    from megatron_ptune.config.yaml_io import backbone_override

    return [*options.overrides, *backbone_override(options.backbone)]


def _result(line: str) -> None:
    if is_first_rank():
        try:
            print(line, flush=True)
        except BrokenPipeError:  # the reader has all that it wants, as `head` does
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
