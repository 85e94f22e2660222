"""`ptune generate`, `predict`, `evaluate` and `compare`."""

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatron_ptune.api import TunedModel
from megatron_ptune.cli.output import print_result
from megatron_ptune.cli.overrides import overrides_in
from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.config.yaml_io import as_override, backbone_override, load_settings
from megatron_ptune.data.readers.file_names import split_part
from megatron_ptune.data.readers.json_rows import parse_row, parse_value
from megatron_ptune.data.records import BadRowError
from megatron_ptune.formats.config_files.nemo_predict import PredictConfig
from megatron_ptune.formats.storage.overwriting import FilesInUse, refuse_if_in_use
from megatron_ptune.inference.evaluation.comparison import Contender, compare_tasks
from megatron_ptune.inference.evaluation.custom_metric import MetricFunction
from megatron_ptune.inference.evaluation.summaries import Scorer
from megatron_ptune.inference.loading.model_plan import (
    ModelPlan,
    open_bare,
    open_tuned,
    saved_layout,
)
from megatron_ptune.inference.loading.untuned import open_untuned
from megatron_ptune.inference.predict.router import check_task_is_known
from megatron_ptune.parallel.environment import needs_ranks_started
from megatron_ptune.parallel.signals import StopNow, handling_stop_signals
from megatron_ptune.parallel.watchdog import watchdog
from megatron_ptune.pretrained.opening import open_pretrained
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.hub import hub_name
from megatron_ptune.utils.logs import get_logger, is_first_rank, printable
from megatron_ptune.utils.text_files import with_nulls
from megatron_ptune.utils.user_functions import load_function

logger = get_logger(__name__)


def generate(options: Namespace) -> None:
    """Run `ptune generate`."""
    archive, inputs, overrides = options.archive, options.input, overrides_in(options)
    if archive is None and options.backbone is None:
        raise UserError("Give an ARCHIVE, or --backbone for plain prompts.")
    if archive is None:
        plan = open_bare(overrides)
    elif options.backbone is None or _names_an_archive(archive):
        plan = open_tuned(archive, overrides)
    else:  # a bare backbone needs no archive, so the first word is an input
        plan, inputs = open_bare(overrides), [archive, *inputs]

    def job(model: TunedModel) -> None:
        for batch in [inputs] if inputs else _typed_batches(model, plan.placement.timeout_seconds):
            rows = [_row_or_text(text) for text in batch if text.strip()]
            results = iter(model.generate(rows, task=options.task, plain=options.plain))
            for text in batch:
                if not text.strip():
                    print_result("")  # so that the lines in and out stay aligned
                else:
                    _print_answer(next(results), as_json=options.json)

    run_on_ranks(plan, options, job)


def predict(options: Namespace) -> None:
    """Run `ptune predict`."""
    if options.config is not None and not (options.archive or options.output):
        _predict_as_nemo(options)
    elif options.config is None and options.data and options.output:
        plan = open_tuned(options.archive, overrides_in(options))
        _predict_files(plan, options.data, options.output, options)
    else:
        raise UserError("Give ARCHIVE DATA --output FILE, or else --config FILE.")


def _predict_files(plan: ModelPlan, files: list[str], output: str, options: Namespace) -> None:
    def job(model: TunedModel) -> None:
        rows = model.predict(files, output, task=options.task, force=options.force)
        logger.info(f"wrote {counted(rows, 'line')} to {output}")

    run_on_ranks(plan, options, job)


def _predict_as_nemo(options: Namespace) -> None:
    config = load_settings(PredictConfig, options.config, options.overrides)
    overrides = _overrides_of(config, options.backbone)
    if config.pred_file_path is not None:
        in_use = FilesInUse(inputs=(Path(options.config).expanduser(),))
        refuse_if_in_use(Path(config.pred_file_path).expanduser(), in_use)
    elif options.force:
        raise UserError("--force has no file to replace. Set pred_file_path, or leave it out.")
    plan = open_bare(overrides) if config.archive is None else open_tuned(config.archive, overrides)

    def print_answers(model: TunedModel) -> None:
        for result in model.generate(config.inputs, task=options.task):
            _print_answer(result, as_json=config.inference.compute_logprob)

    if config.pred_file_path is None:
        run_on_ranks(plan, options, print_answers)
    else:
        _predict_files(plan, config.files, config.pred_file_path, options)


def _print_answer(result: Generation, *, as_json: bool) -> None:
    print_result(json.dumps(asdict(result)) if as_json else printable(result.one_line()))


def evaluate(options: Namespace) -> None:
    """Run `ptune evaluate`."""
    files, overrides = options.data, overrides_in(options)
    if options.config is None and files:
        plan = open_tuned(options.archive, overrides)
    elif options.config is not None and options.archive is not None:
        plan, files = open_untuned(options.config, overrides), [options.archive, *files]
    else:
        raise UserError("Give ARCHIVE DATA, or for the untuned baseline --config FILE DATA.")

    metric = _metric_in(options)

    def job(model: TunedModel) -> None:
        report = model.evaluate(files, task=options.task, metric=metric)
        print_result(json.dumps(with_nulls(report)))

    run_on_ranks(plan, options, job)


def compare(options: Namespace) -> None:
    """Run `ptune compare`."""
    *names, data = options.paths
    if len(names) < 2 or data.endswith(".ptune"):
        raise UserError("Give two or more archives, and then the file of rows to score them on.")
    if options.rows < 0:
        raise UserError(f"--rows is {options.rows}. Give 0 or more.")
    custom, plans = _metric_in(options), []
    for path, task in map(split_part, names):
        plans.append((open_tuned(path, overrides_in(options)), task or options.task))
        check_task_is_known(task or options.task, plans[-1][0].tasks)

    def job(_: TunedModel) -> None:
        contenders = []
        for name, (plan, task) in zip(names, plans, strict=True):
            scored = TunedModel(plan).score_rows(data, task, {}, custom)  # one at a time
            contenders.append(Contender(name, Scorer(plan.tasks.values(), custom), scored))
        comparisons = compare_tasks(contenders)
        if options.json:
            print_result(json.dumps(with_nulls({x.task: asdict(x) for x in comparisons})))
        else:
            sections = ("\n".join(x.lines(options.rows)) for x in comparisons)
            print_result(printable("\n\n".join(sections)))

    run_on_ranks(plans[0][0], options, job)


def _metric_in(options: Namespace) -> MetricFunction | None:
    """Returns the function that `--metric` names, if it is given."""
    return None if options.metric is None else load_function(options.metric, "--metric")


def _overrides_of(config: PredictConfig, backbone: str | None) -> list[str]:
    if not (config.archive or config.backbone or backbone):
        raise UserError("The config names no model. Set gpt_model_file, or give --backbone.")
    if unread := config.without_effect():
        logger.warning(f"These have no effect here: {', '.join(unread)}.")
    overrides = [as_override(key, value) for key, value in config.overrides().items()]
    overrides += backbone_override(backbone)
    if config.wants_saved_layout:
        if config.archive is None:
            saved = open_pretrained(backbone or str(config.backbone), None).saved_layout
        else:
            saved = saved_layout(Path(config.archive).expanduser(), overrides)
        overrides += [as_override(*item) for item in config.layout_overrides(saved).items()]
    return overrides


def run_on_ranks(plan: ModelPlan, options: Namespace, job: Callable[[TunedModel], None]) -> None:
    """Do the job here, or start the ranks that `trainer.devices` asks for on the same command."""

    def stop(*_: object) -> None:
        raise StopNow("Stopped by a signal. No output file was changed.")

    layout = plan.placement.layout
    with handling_stop_signals(stop):
        if needs_ranks_started(layout):
            from megatron_ptune.parallel.launcher import run_local_ranks  # it needs torch

            run_local_ranks(layout.world_size, options.arguments)
        else:
            job(TunedModel(plan))


def _names_an_archive(word: str) -> bool:
    return word.endswith(".ptune") or hub_name(word) is not None or os.path.lexists(word)


def _typed_batches(model: TunedModel, timeout_seconds: float) -> Iterator[list[str]]:
    """Standard input, which the first rank reads: a line at a time from a person, else at once."""
    everyone = model.predictor.world.everyone

    def read() -> list[str]:
        lines = [sys.stdin.readline()] if sys.stdin.isatty() else sys.stdin.readlines()
        return [line.removeprefix("\ufeff").rstrip("\r\n") for line in lines if line]

    def share() -> list[str]:
        with watchdog().watching(timeout_seconds), watchdog().timeout_suspended():
            return everyone.broadcast_object(read() if is_first_rank() else [])

    while lines := share():
        yield lines


def _row_or_text(text: str) -> Any:
    try:
        if re.match(r'\s*\[\s*\{\s*"(role|from|content|value)"', text):
            return parse_value(text)
        return parse_row(text) if re.match(r'\s*\{\s*"', text) else text
    except BadRowError as problem:
        raise UserError(f"{text[:60]!r} {problem}") from None
