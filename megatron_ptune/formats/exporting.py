"""Writing an archive's prompts in another tool's format."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.prompt import PROJECTOR
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.formats.format import FORMATS, Export
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.formats.storage.overwriting import FilesInUse, refuse_if_in_use
from megatron_ptune.model.methods import check_fits
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.utils.atomic import atomic_write, explained_write_errors, refuse_to_replace
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def export_prompts(
    format_name: str, export: Export, output: Path, *, force: bool, in_use: FilesInUse | None = None
) -> list[Path]:
    """Write an export whole or not at all, and return its files.

    A run gives no `in_use`, since it has checked its output before its first step.
    """
    format_, architecture = FORMATS[format_name], export.backbone.architecture
    if format_.single_task_file and len(export.tasks) != 1:
        names = ", ".join(task.spec.name for task in export.tasks)
        raise UserError(f"{format_.single_task_file} holds one task. Choose with --task: {names}.")
    tasks = [
        replace(x, spec=OBJECTIVES[x.spec.objective].for_export(x.spec))
        for x in _exportable_tasks(format_name, export)
    ]
    export = replace(export, tasks=tasks)
    for task in export.tasks:
        check_fits(task.spec.name, task.prompt, architecture)
    folder = export.backbone.folder
    own = [folder.path, Path(folder.name).expanduser()] if folder.is_local else []
    own += [path.parent for path in own if path.name.startswith("iter_")]
    if output.resolve() in map(Path.resolve, own):
        raise UserError(f"The output {output} is the backbone. Name another folder.")
    files = format_.files(export, output)
    stale = [output / name for name in format_.occasional_files if output / name not in files]
    for path in (*files, *stale):
        if path.is_dir():
            raise UserError(f"The output {path} is a folder. Name a file to write.")
        if in_use is not None:
            refuse_if_in_use(path, in_use)
        refuse_to_replace(path, force=force)
    with ExitStack() as unfinished:  # no file takes its place before all are written
        for path, content in files.items():
            with explained_write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            file = unfinished.enter_context(atomic_write(path))
            file.writelines([content] if isinstance(content, bytes) else content)
    for path in stale:
        path.unlink(missing_ok=True)
    return list(files)


def _exportable_tasks(format_name: str, export: Export) -> list[StoredTask]:
    kept, refusals = [], []
    for task in export.tasks:
        architecture, has_speech = export.backbone.architecture, PROJECTOR in task.arrays
        reason = why_not_exportable(format_name, task.spec, architecture, has_speech=has_speech)
        if reason is None and task.spec.has_adapter and len(export.tasks) > 1:
            reason = "its adapter would change the other tasks too. Choose it alone, with --task"
        if reason:
            refusals.append(f"{task.spec.name!r} cannot be exported as {format_name}: {reason}.")
        else:
            kept.append(task)
    if refusals and not (kept and FORMATS[format_name].leaves_out_tasks):
        raise UserError(refusals[0])
    for refusal in refusals:
        logger.warning(f"{refusal} It is left out.")
    return kept


def why_not_exportable(
    format_name: str, task: TaskSpec, architecture: Architecture, *, has_speech: bool
) -> str | None:
    """Returns why a format cannot hold a task, or else None. It is known before training."""
    if not task.is_tuned:
        return "the task has no prompt"
    if has_speech:
        return "it has no place for a projector. Use ptune"
    generates = OBJECTIVES[task.objective].generates
    if generates != FORMATS[format_name].generates:
        return f"it has no place for {task.objective}. Use {'ptune' if generates else 'onnx'}"
    if task.has_adapter and not FORMATS[format_name].holds_adapters:
        return "it has no place for an adapter"
    return FORMATS[format_name].unsupported_reason(task, architecture)
