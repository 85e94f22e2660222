"""Writing an archive's prompts in another tool's format."""

from pathlib import Path

from megatron_ptune.interop.format import FORMATS, Export
from megatron_ptune.objectives.objective import OBJECTIVES
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.prompt import PROJECTOR, check_fits
from megatron_ptune.specs.task_spec import TaskSpec
from megatron_ptune.utils.atomic import explained_write_errors, refuse_to_replace, write_atomically
from megatron_ptune.utils.errors import UserError


def export_prompts(format_name: str, export: Export, output: Path, *, force: bool) -> list[Path]:
    """Returns the files that it wrote. Nothing is written unless all of them can be."""
    architecture = export.backbone.architecture
    refusal = FORMATS[format_name].why_not_together([task.spec for task in export.tasks])
    if refusal is not None:
        raise UserError(refusal)
    for task in export.tasks:
        name, has_speech = task.spec.name, PROJECTOR in task.arrays
        reason = why_not_exportable(format_name, task.spec, architecture, has_speech=has_speech)
        if reason is not None:
            raise UserError(f"{name!r} cannot be exported as {format_name}: {reason}.")
        check_fits(name, task.prompt, architecture)
    files = FORMATS[format_name].files(export, output)
    for path in files:
        if path.is_dir():
            raise UserError(f"The output {path} is a folder. Name a file to write.")
        refuse_to_replace(path, force=force)
    for path, content in files.items():
        with explained_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return list(files)


def why_not_exportable(
    format_name: str, task: TaskSpec, architecture: Architecture, *, has_speech: bool
) -> str | None:
    """It follows from the task's settings, so it is known before any training."""
    if task.depth is None:
        return "the task has no prompt"
    if has_speech:
        return "it has no place for a projector. Use ptune"
    if not OBJECTIVES[task.objective].generates:
        return f"it has no place for {task.objective}. Use ptune"
    return FORMATS[format_name].unsupported_reason(task, architecture)
