"""Which files and rows make up training, validation and test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megatron_ptune.config.data_section import DataAccessConfig, DataConfig
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.hold_out import HoldOut
from megatron_ptune.config.specs.task_request import Split, TaskRequest
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.file_sources import FileSource, saved_splits
from megatron_ptune.data.loading import load_examples
from megatron_ptune.data.question_rows import input_encoder
from megatron_ptune.data.readers import RARER_SUFFIXES, SUFFIXES
from megatron_ptune.data.readers.file_names import format_suffix
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.token_cache import TokenCache
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.resolve.holding_out import ParentsHoldOuts, hold_out
from megatron_ptune.utils.cache import cache_folder
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_STEMS: dict[Split, str] = {
    "train_ds": "training",
    "validation_ds": "validation",
    "test_ds": "test",
}
SPLIT_NAMES: dict[Split, tuple[str, ...]] = {
    "train_ds": ("train", "training"),
    "validation_ds": ("validation", "valid", "val", "dev"),
    "test_ds": ("test",),
}
"""The names under which data sets publish each split."""

_WRITTEN_ROWS_HELD_OUT = 0.1


@dataclass(frozen=True)
class Splits:
    """The new tasks' examples."""

    training: Examples
    validation: Examples
    test: Examples
    with_held_out: Examples
    """The training rows before `validation_share` took any."""
    blend: tuple[tuple[int, float], ...]
    """With `train_weights`, each source's count of training rows and its weight."""
    hold_outs: Mapping[str, Sequence[HoldOut]]
    scored_files: Mapping[str, Sequence[str]]
    """The splits in whose files each task has rows to score."""


def token_cache_for(data: DataAccessConfig) -> TokenCache:
    """Return the token cache that a config names."""
    return TokenCache(cache_folder(data.index_mapping_dir), data.memmap_workers)


def load_splits(
    model: ModelConfig,
    tasks: Sequence[TaskRequest],
    encoders: Mapping[str, RowEncoder],
    split_seed: int,
    written_rows: Mapping[str, str],
    parents: Mapping[str, Sequence[HoldOut]],
    *,
    keep_fields: bool,
) -> Splits:
    """Return the new tasks' rows, with any `validation_share` held out.

    `written_rows` has a file of training rows for each task whose rows the backbone has written.
    `parents` has the rules of each stored task. With `keep_fields`, examples have their whole rows.
    """
    cache, share = token_cache_for(model.data), model.data.validation_share
    if written_rows:
        # Writing them may have taken a GPU, after which a process should not fork.
        cache = TokenCache(cache.folder, model.data.memmap_workers or 1)
        validated = {source.task for source in split_sources(model.data, tasks, "validation_ds")}
        if not (share or None in validated or written_rows.keys() <= validated):
            share = _WRITTEN_ROWS_HELD_OUT

    load = partial(load_sources, model, encoders=encoders, cache=cache, keep_fields=keep_fields)
    sources = split_sources(model.data, tasks, "train_ds", written_rows=written_rows)
    _check_weights(model.data.train_weights, sources)
    given = load(sources)
    for task in tasks:
        if model.trains and not given.is_of(task.name).any():
            key = OBJECTIVES[task.objective].written_rows_key
            advice = f" To have {key} written, give each other task its own train_ds instead."
            raise UserError(
                f"The task {task.name!r} has no training rows. Name a file that has some in "
                "model.data.train_ds, or leave the task out of model.new_tasks."
                + (advice if key else "")
            )
    data = model.data
    validation, test = (load(split_sources(data, tasks, x)) for x in ("validation_ds", "test_ds"))
    source = partial(FileSource, columns=data.columns, encoding=data.encoding)
    inputs_of = partial(_load_inputs, model, encoders, cache)
    unscored = inputs_of(data.held_out_ds if data.keep_held_out else ())
    of_files = {"validation_ds": validation, "test_ds": test, "held_out_ds": unscored}
    scored_files = {
        task: [split for split, rows in of_files.items() if rows.is_of(task).any()]
        for task in model.new_tasks
    }
    if model.data.keep_held_out:
        rules = {name: parents.get(name, ()) for name in model.new_tasks}
        earlier, files = load([*map(source, data.parent_ds)]), [*data.parent_ds, *data.seen_ds]

        def trained_in(paths: Sequence[str]) -> Examples:
            own = load([source(x) for x in paths if x in data.parent_ds])
            return own + inputs_of([x for x in paths if x in data.seen_ds])

        before = ParentsHoldOuts(rules, encoders, earlier, files, trained_in)
        held = before.hold_out(share, split_seed, given, validation, test + unscored)
        if untrained := [x for x in model.new_tasks if not held.training.is_of(x).any()]:
            raise UserError(
                f"Every row of {untrained[0]!r} is one that its parent held out. Add rows, or set "
                "model.data.keep_held_out=false."
            )
    else:
        held = hold_out(model.new_tasks, share, split_seed, given, validation)
    blend = _blend(model.data.train_weights, sources, held.training)
    validation, test = held.validation.without_earlier_turns(), test.without_earlier_turns()
    return Splits(held.training, validation, test, given, blend, held.rules, scored_files)


def _load_inputs(
    model: ModelConfig, encoders: Mapping[str, RowEncoder], cache: TokenCache, paths: Sequence[str]
) -> Examples:
    """Return the files' inputs, as those of each new task that can read them.

    A file may have been one task's own, and so need not say which.
    """
    data, examples = model.data, Examples([])
    for path in paths:
        source, errors = FileSource(path, columns=data.columns, encoding=data.encoding), []
        for name in model.new_tasks:
            encoder = encoders[name]
            if OBJECTIVES[encoder.task.objective].generates:
                encoder = input_encoder(encoder)
            readers, skip = {**encoders, name: encoder}, data.skip_bad_rows
            try:
                examples += load_examples([source], readers, [name], cache, skip_bad_rows=skip)
            except UserError as error:
                errors.append(error)
        if len(errors) == len(model.new_tasks):
            raise UserError(
                f"{errors[0]}\nThis file is an earlier run's. Give its inputs in this task's "
                "fields, in model.data.held_out_ds if they were scored, or else seen_ds."
            )
    return examples


def tasks_to_write_rows_for(model: ModelConfig, tasks: Sequence[TaskRequest]) -> list[str]:
    """Return the new tasks that have no training files, and whose objectives write rows."""
    names = []
    for task in tasks:
        if (key := OBJECTIVES[task.objective].written_rows_key) is None:
            continue
        has_files = task.files["train_ds"] or split_sources(model.data, (), "train_ds")
        if model.trains and not has_files:
            names.append(task.name)
        elif task.options[key]:
            logger.warning(f"{key} of {task.name!r} has no effect beside training files.")
    return names


def load_sources(
    model: ModelConfig,
    sources: Sequence[FileSource],
    encoders: Mapping[str, RowEncoder],
    cache: TokenCache | None = None,
    *,
    keep_fields: bool = False,
) -> Examples:
    """Return the new tasks' rows in these files, through `cache` or else the config's own."""
    cache, skip = cache or token_cache_for(model.data), model.data.skip_bad_rows
    return load_examples(
        sources, encoders, model.new_tasks, cache, skip_bad_rows=skip, keep_fields=keep_fields
    )


def split_sources(
    data: DataConfig,
    tasks: Sequence[TaskRequest],
    split: Split,
    written_rows: Mapping[str, str] | None = None,
) -> list[FileSource]:
    """Return a split's files: those of `model.data`, then each task's own."""
    prefix = split.removesuffix("_ds")
    shared = getattr(data, split) or getattr(data, f"{prefix}_manifest")
    if not shared and data.dataset_root is not None:
        shared = files_in_root(Path(data.dataset_root).expanduser(), split)
    shards = getattr(data, f"{prefix}_audio_path")
    sources = [FileSource(path, None, shards, data.columns, data.encoding) for path in shared]
    for task in tasks:
        written = (written_rows or {}).get(task.name)
        sources += [
            FileSource(path, task.name, shards, data.columns, data.encoding)
            for path in ([written] if written else task.files[split])
        ]
    return sources


def files_in_root(root: Path, split: Split) -> list[str]:
    """Return the files of one split in a `dataset_root`."""
    if saved := saved_splits(root):
        return [str(root / name) for name in SPLIT_NAMES[split] if name in saved][:1]
    try:
        files = sorted(x for x in root.iterdir() if format_suffix(x) in SUFFIXES + RARER_SUFFIXES)
    except OSError as error:
        raise UserError(
            f"model.data.dataset_root: {root}: {error.strerror}. Name a folder that holds "
            "training.jsonl."
        ) from None

    def stem_of(path: Path) -> str:
        return path.name.lower().removesuffix(".gz").removesuffix(format_suffix(path))

    found = [path for path in files if stem_of(path) == _STEMS[split]]
    # A workbook often lies beside the CSV that was saved from it.
    found = [path for path in found if format_suffix(path) in SUFFIXES] or found
    if len(found) > 1:
        names = " and ".join(path.name for path in found)
        raise UserError(f"model.data.dataset_root has {names}. Name one in model.data.{split}.")
    others = ", ".join(path.name for path in files if stem_of(path) not in _STEMS.values())
    if not found and others:
        logger.warning(
            f"{root} has no {_STEMS[split]}.jsonl. To use one of {others}, set model.data.{split}."
        )
    return [str(path) for path in found]


def _check_weights(weights: Sequence[float], sources: list[FileSource]) -> None:
    if len(weights) not in (0, len(sources)):
        raise UserError(
            f"model.data.train_weights has {counted(len(weights), 'value')}. Give one for each "
            f"entry of train_ds, in this order: {', '.join(source.pattern for source in sources)}."
        )


def _blend(
    weights: Sequence[float], sources: list[FileSource], training: Examples
) -> tuple[tuple[int, float], ...]:
    if not weights:
        return ()
    by_file = iter(training.rows_by_file())
    sizes = [sum(next(by_file) for _ in source.paths()) for source in sources]
    for source, size in zip(sources, sizes, strict=True):
        if not size:
            raise UserError(
                f"{source.pattern} has a weight, but no rows to train on. Leave it out."
            )
    return tuple(zip(sizes, weights, strict=True))
