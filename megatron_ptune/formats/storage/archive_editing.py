"""Describing, merging, removing and renaming the tasks of archives.

No task changes by a bit, and an archive keeps no trace of the tasks that it does not have.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tokenizers

from megatron_ptune.config.specs.task_spec import TaskDefaults
from megatron_ptune.config.specs.vocabulary import TokenizerSpec
from megatron_ptune.formats.storage.archive import Archive, StoredTask, read_archive
from megatron_ptune.formats.storage.matching import speech_fingerprints
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.utils.errors import UserError, suggest

_GENERAL_KEYS = (
    "seed",
    "virtual_prompt_style",
    "p_tuning",
    "lora",
    "global_batch_size",
    "micro_batch_size",
    "rampup_batch_size",
    "optim",
)
"""The keys of `model` that say how a run tuned, and nothing of what it tuned or from which data."""


def describe_tasks(archive: Archive) -> list[dict[str, Any]]:
    """Returns a summary of each task, as `ptune prompts list` shows it."""
    return [
        {
            "task": name,
            "virtual_tokens": task.spec.virtual_tokens,
            **task.tuning.model_dump(include={"method", "step", "validation"}),
            "template": task.spec.template.summary,
        }
        for name, task in archive.tasks.items()
    ]


def describe_config(archive: Archive) -> dict[str, Any]:
    """Returns the config that wrote the archive, with its present tasks and backbone."""
    now = {
        "language_model_path": archive.backbone.name,
        "restore_path": None,
        "task_templates": [task.settings() for task in archive.tasks.values()],
        "existing_tasks": list(archive.tasks),
        "new_tasks": [],
    }
    return {**archive.provenance, "model": _model(archive) | now}


def merge_archives(paths: Sequence[str]) -> Archive:
    """Returns one archive of all their tasks, each with its own tokenizer and defaults."""
    archives = [read_archive(path) for path in paths]
    # Imported prompts have no fingerprint, and are taken to be for the others' weights.
    records = [archive.backbone for archive in archives]
    backbone = max(records, key=lambda x: (bool(x.fingerprint), bool(x.dense_fingerprint)))
    expected = _conditions(archives[0], backbone)
    tasks, homes = {}, dict[str, str]()
    for path, archive in zip(paths, archives, strict=True):
        unlike = [key for key, x in _conditions(archive, backbone).items() if x != expected[key]]
        if unlike:
            raise UserError(
                f"{paths[0]} and {path} differ in {' and '.join(unlike)}, so their prompts cannot "
                "share an archive. Keep them apart, or tune one of them again."
            )
        for name, task in archive.tasks.items():
            if name in tasks:
                raise UserError(
                    f"Both {homes[name]} and {path} have the task {name!r}. Give one another name "
                    "with `ptune prompts rename`, or take it out with `ptune prompts remove`."
                )
            tokenizer = task.spec.tokenizer or archive.tokenizer
            kept = None if tokenizer == archives[0].tokenizer else tokenizer
            tasks[name], homes[name] = replace(task, spec=replace(task.spec, tokenizer=kept)), path
    encoders = sorted({archive.speech_encoder for archive in archives if archive.has_speech})
    if len(encoders) > 1:
        raise UserError(f"The archives have speech from {' and '.join(encoders)}. Keep them apart.")
    if len(speech_fingerprints(tasks.values())) > 1:
        raise UserError(f"The archives are for two versions of {encoders[0]}. Keep them apart.")
    first = archives[0]
    longest = max(archive.defaults.row_format.max_seq_length for archive in archives)
    row_format = replace(first.defaults.row_format, max_seq_length=longest)
    return replace(
        _without_stale_traces(first),
        backbone=backbone,
        speech_encoder=encoders[0] if encoders else first.speech_encoder,
        defaults=replace(first.defaults, row_format=row_format),
        tasks=tasks,
    )


def check_has_tasks(archive: Archive, names: Sequence[str]) -> None:
    """Raise UserError unless the archive has a task of each name."""
    for name in names:
        if name not in archive.tasks:
            raise UserError(f"The archive has no task {name!r}. {suggest(name, archive.tasks)}")


def without_tasks(archive: Archive, names: Sequence[str]) -> Archive:
    """Returns the archive without these tasks, and with no trace of them."""
    check_has_tasks(archive, names)
    kept = {name: task for name, task in archive.tasks.items() if name not in names}
    if not kept:
        raise UserError("That would leave the archive with no task. Delete the file instead.")
    for name, task in kept.items():
        if task.tuning.init_from_task not in kept:
            kept[name] = _with_start(task, None)
    defaults, in_use = archive.defaults, [TaskDefaults.of(task.spec) for task in kept.values()]
    if defaults.decoding not in (x.decoding for x in in_use):  # it may hold a schema or end strings
        defaults = replace(defaults, decoding=in_use[0].decoding)
    return _without_stale_traces(replace(archive, tasks=kept, defaults=defaults))


def with_task_renamed(archive: Archive, old: str, new: str) -> Archive:
    """Returns the archive with a task renamed. Rows with its first name are still its rows."""
    check_has_tasks(archive, [old])
    if new in archive.tasks:
        raise UserError(f"The archive has a task {new!r} already. Choose another name.")
    if not new or new != new.strip():
        raise UserError(f"{new!r} is no name for a task. Give one without spaces at its ends.")
    task = archive.tasks[old]
    first_name = task.spec.template.former_name or old
    template = replace(task.spec.template, former_name=None if first_name == new else first_name)
    renamed = replace(task, spec=replace(task.spec, name=new, template=template))
    tasks = [renamed if other is task else other for other in archive.tasks.values()]
    tasks = [_with_start(x, new) if x.tuning.init_from_task == old else x for x in tasks]
    return _without_stale_traces(replace(archive, tasks={x.spec.name: x for x in tasks}))


def of_own_tasks(archive: Archive) -> Archive:
    """Returns a run's archive without the templates that its config has for other tasks."""
    model = _model(archive)
    templates = [x for x in model["task_templates"] if x["taskname"] in archive.tasks]
    provenance = {**archive.provenance, "model": model | {"task_templates": templates}}
    return replace(archive, provenance=provenance)


def have_same_tokens(first: TokenizerSpec, second: TokenizerSpec) -> bool:
    """Returns whether each id means the same to both, though they may split text otherwise."""
    if first.special != second.special:
        return False
    return first == second or _vocabulary(first) == _vocabulary(second)


def _conditions(archive: Archive, backbone: BackboneRecord) -> dict[str, Any]:
    """Returns what all tasks of an archive share, and mean nothing without."""
    fingerprint = archive.backbone.fingerprint or backbone.fingerprint
    return {
        "the backbone's weights": (fingerprint, archive.backbone.hidden_size),
        "the Dense modules": archive.backbone.dense_fingerprint or backbone.dense_fingerprint,
        "the vocabulary": _vocabulary(archive.tokenizer),
        "the special tokens": archive.tokenizer.special,
    }


def _vocabulary(spec: TokenizerSpec) -> dict[str, int]:
    """Returns the pieces less the special tokens, which only some readings of a file list."""
    tokenizer = tokenizers.Tokenizer.from_str(spec.definition)
    special = {x.content for x in tokenizer.get_added_tokens_decoder().values() if x.special}
    pieces = tokenizer.get_vocab(with_added_tokens=False)
    return {piece: id_ for piece, id_ in pieces.items() if piece not in special}


def _with_start(task: StoredTask, init_from_task: str | None) -> StoredTask:
    """Returns the task, as started from the prompt of a task of that name."""
    return replace(task, tuning=task.tuning.model_copy(update={"init_from_task": init_from_task}))


def _without_stale_traces(archive: Archive) -> Archive:
    """Returns the archive, with less provenance if that tells of a removed or renamed task."""
    model = _model(archive)
    described = [task.get("taskname") for task in model.get("task_templates", ())]
    if archive.tasks.keys() >= {*described, *model.get("new_tasks", ())}:
        return archive
    return replace(archive, provenance=_general_provenance(archive))


def tasks_of_the_run(archive: Archive) -> list[str]:
    """Returns the tasks that the archive's own run has tuned, under their present names."""
    tuned = _model(archive).get("new_tasks", ())
    return [
        name
        for name, task in archive.tasks.items()
        if {name, task.spec.template.former_name}.intersection(tuned)
    ]


def _general_provenance(archive: Archive) -> dict[str, Any]:
    """Returns how the archive's run tuned; or nothing, if none of that run's tasks is left."""
    model = _model(archive)
    tuned = tasks_of_the_run(archive)
    if not tuned:
        return {}
    general = {key: model[key] for key in _GENERAL_KEYS if key in model}
    trainer = archive.provenance.get("trainer", {})
    return {"trainer": trainer, "model": general | {"new_tasks": tuned}}


def _model(archive: Archive) -> dict[str, Any]:
    return dict(archive.provenance.get("model", {}))
