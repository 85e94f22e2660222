"""Reading labelled files into examples, before any weights are loaded."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_ptune.config.data_section import DataConfig
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.file_sources import FileSource, Split, check_weights, split_sources
from megatron_ptune.data.preprocessing import Recipe
from megatron_ptune.data.records import Problems
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.token_cache import open_tokenised
from megatron_ptune.speech.audio import Recordings
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.seeds import derive_seed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    training: Examples
    validation: Examples
    test: Examples
    with_held_out: Examples
    """The training rows before `validation_share` took any."""
    blend: tuple[tuple[int, float], ...]
    """With `train_weights`, each source's count of training rows and its weight."""


def load_splits(model: ModelConfig, encoders: Mapping[str, RowEncoder]) -> Splits:
    """The new tasks' examples."""
    sources = split_sources(model, "train_ds")
    check_weights(model, sources)
    training = load_split(model, "train_ds", encoders, sources)
    for task in model.prompt_depths:
        if not training.is_of(task).any():
            raise UserError(
                f"The task {task!r} has no training rows. Name a file that has some in "
                "model.data.train_ds, or leave the task out of model.new_tasks."
            )
    validation, test = (load_split(model, s, encoders) for s in ("validation_ds", "test_ds"))
    given = training
    if model.data.validation_share:
        training, validation = _hold_out(model, training, validation)
    return Splits(training, validation, test, given, _blend(model, sources, training))


def load_split(
    model: ModelConfig,
    split: Split,
    encoders: Mapping[str, RowEncoder],
    sources: Sequence[FileSource] | None = None,
) -> Examples:
    sources = split_sources(model, split) if sources is None else sources
    data = model.data
    return load_examples(sources, encoders, data, model.new_tasks, skips=data.skip_bad_rows)


def load_examples(
    sources: Sequence[FileSource],
    encoders: Mapping[str, RowEncoder],
    data: DataConfig,
    wanted: Collection[str],
    *,
    skips: bool = False,
) -> Examples:
    """Rows of a known task that is not `wanted` are left out, counted and said."""
    files, problems, left_out = [], Problems(), Counter[str]()
    for source in sources:
        for path in source.paths():
            recordings = Recordings(Path(path).parent, source.shards)
            files.append(
                open_tokenised(path, Recipe(encoders, source.task, wanted, recordings), data)
            )
            summary = files[-1].summary
            for remark in summary.remarks:
                logger.warning(f"{path} {remark}")
            problems.extend((f"{path}, {x}" for x in summary.first_problems), summary.bad_rows)
            left_out.update(summary.left_out)
            if not (summary.rows or summary.left_out or summary.bad_rows):
                raise UserError(f"{path}: has no rows. Fill it, or leave it out.")
    # A file with no good row at all is the wrong file, or the template is wrong.
    if not skips or any(not (file.summary.rows or file.summary.left_out) for file in files):
        problems.raise_if_any()
    if problems.count:
        logger.warning(f"Skipped {counted(problems.count, 'bad row')}:\n{problems}")
    for task, count in left_out.items():
        logger.warning(f"Left out {counted(count, 'row')} of {task!r}, which is not a new task.")
    return Examples(files, list(encoders))


def _hold_out(
    model: ModelConfig, training: Examples, validation: Examples
) -> tuple[Examples, Examples]:
    """For each task without validation rows. Rows with the same input stay on the same side."""
    tasks = [task for task in model.new_tasks if not validation.is_of(task).any()]
    if not tasks:
        logger.warning("model.data.validation_share has no effect: every task has validation rows.")
    # An odd multiplier reorders the hashes without merging any.
    keys = training.column("input_hash") * np.uint64(derive_seed(model.seed, "validation") | 1)
    is_held = np.zeros(len(training), bool)
    for task in tasks:
        is_own = training.is_of(task)
        distinct = np.unique(keys[is_own])
        if len(distinct) < 2:
            raise UserError(
                f"model.data.validation_share: the task {task!r} has too few different training "
                "rows to share. Add rows, or leave the setting out."
            )
        count = round(model.data.validation_share * len(distinct))
        is_held |= is_own & (keys < distinct[min(max(1, count), len(distinct) - 1)])
    return training.where(~is_held), validation + training.where(is_held)


def _blend(
    model: ModelConfig, sources: list[FileSource], training: Examples
) -> tuple[tuple[int, float], ...]:
    if not model.data.train_weights:
        return ()
    by_file = iter(training.rows_by_file())
    sizes = [sum(next(by_file) for _ in source.paths()) for source in sources]
    for source, size in zip(sources, sizes, strict=True):
        if not size:
            raise UserError(
                f"{source.pattern} has a weight, but no rows to train on. Leave it out."
            )
    return tuple(zip(sizes, model.data.train_weights, strict=True))
