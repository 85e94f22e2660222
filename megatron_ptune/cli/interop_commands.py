"""`ptune import` and `ptune export`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from megatron_ptune.cli.output import free_output
from megatron_ptune.cli.overrides import overrides_in
from megatron_ptune.interop.exporting import export_prompts
from megatron_ptune.interop.format import FORMATS, Export
from megatron_ptune.planning.importing import import_prompts
from megatron_ptune.planning.model_plan import open_tuned
from megatron_ptune.storage.archive import write_archive
from megatron_ptune.storage.archive_editing import check_has_tasks
from megatron_ptune.utils.errors import UserError, suggest
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def import_(options: Namespace) -> None:
    output = free_output(options)
    archive = import_prompts(options.path, overrides_in(options), options.task)
    write_archive(output, archive)
    logger.info(f"wrote {output}, for {archive.backbone.name}")
    for name, task in archive.tasks.items():
        logger.info(f"  {name}: {task.spec.template.summary!r}")


def export(options: Namespace) -> None:
    if options.format not in FORMATS:
        raise UserError(
            f"--format: there is no {options.format!r}. {suggest(options.format, FORMATS)}"
        )
    plan = open_tuned(options.archive, overrides_in(options))
    output = Path(options.output).expanduser()
    if plan.archive is None:
        raise UserError(f"{options.archive} has no prompts. Name an archive.")
    if plan.path is not None and output.resolve() == plan.path.resolve():
        raise UserError(f"The output {options.output} would replace the archive. Name another.")
    if plan.kernels.quantization:
        raise UserError("An export is never quantised. Leave model.quantization out.")
    names = list(plan.tasks) if options.task is None else [options.task]
    check_has_tasks(plan.archive, names)
    chosen = Export(
        tasks=[replace(plan.archive.tasks[name], spec=plan.tasks[name]) for name in names],
        backbone=plan.backbone,
        tokenizer=plan.tokenizer,
        provenance=plan.archive.provenance,
        tuned_on=plan.archive.backbone,
        allow_other_backbone=plan.allow_other_backbone,
        has_other_tokenizer=bool(plan.archive.tokenizer_source),
    )
    written = export_prompts(options.format, chosen, output, force=options.force)
    is_a_folder = all(path.parent == output for path in written)
    logger.info(f"wrote {output if is_a_folder else ', '.join(map(str, written))}")
