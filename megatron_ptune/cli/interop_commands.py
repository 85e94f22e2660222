"""`ptune import`, `export` and `push`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from megatron_ptune.cli.output import print_result
from megatron_ptune.cli.overrides import overrides_in
from megatron_ptune.config.specs.weight_format import WeightFormat
from megatron_ptune.formats.exporting import export_prompts
from megatron_ptune.formats.format import FORMATS, Export
from megatron_ptune.formats.hub import push_archive
from megatron_ptune.formats.importing import import_prompts
from megatron_ptune.formats.storage.archive import write_archive
from megatron_ptune.formats.storage.archive_editing import check_has_tasks
from megatron_ptune.formats.storage.overwriting import FilesInUse, check_archive_output
from megatron_ptune.inference.loading.files_in_use import files_behind, files_of_model
from megatron_ptune.inference.loading.model_plan import open_tuned
from megatron_ptune.utils.errors import UserError, suggest
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def import_(options: Namespace) -> None:
    """Run `ptune import`."""
    source, output = Path(options.path).expanduser(), Path(options.output).expanduser()
    archive = import_prompts(source, overrides_in(options), options.task)
    in_use = FilesInUse(inputs=(source,)) | files_behind(archive, source)
    check_archive_output(output, in_use, force=options.force)
    write_archive(output, archive)
    logger.info(f"wrote {output}, for {archive.backbone.name}")
    for name, task in archive.tasks.items():
        logger.info(f"  {name}: {task.spec.template.summary!r}")


def export(options: Namespace) -> None:
    """Run `ptune export`."""
    if options.format not in FORMATS:
        raise UserError(
            f"--format: there is no {options.format!r}. {suggest(options.format, FORMATS)}"
        )
    used = None if options.task is None else [options.task]
    plan = open_tuned(options.archive, overrides_in(options), used)
    output = Path(options.output).expanduser()
    if plan.archive is None:
        raise UserError(f"{options.archive} has no prompts. Name an archive.")
    if plan.path is not None and output.resolve() == plan.path.resolve():
        raise UserError(f"The output {options.output} would replace the archive. Name another.")
    names = list(plan.tasks) if options.task is None else [options.task]
    check_has_tasks(plan.archive, names)
    weight_format = plan.kernels.weight_format
    tuned_through = {plan.archive.tasks[name].tuning.quantization for name in names}
    if weight_format.quantization not in {None, *tuned_through}:
        raise UserError("An export is never quantised. Leave model.quantization out.")
    chosen = Export(
        tasks=[replace(plan.archive.tasks[name], spec=plan.tasks[name]) for name in names],
        backbone=plan.backbone,
        tokenizer=plan.tokenizer,
        provenance=plan.archive.provenance,
        tuned_on=plan.archive.backbone,
        weight_format=weight_format,
        allow_other_backbone=plan.allow_other_backbone,
        has_other_tokenizer=bool(plan.archive.tokenizer_source),
    )
    in_use = files_of_model(plan)
    written = export_prompts(options.format, chosen, output, force=options.force, in_use=in_use)
    is_a_folder = all(path.parent == output for path in written)
    logger.info(f"wrote {output if is_a_folder else ', '.join(map(str, written))}")
    if weight_format != WeightFormat() and not FORMATS[options.format].holds_backbone:
        logger.warning(
            f"The prompts were tuned through {weight_format}. Load their backbone in that form too."
        )


def push(options: Namespace) -> None:
    """Run `ptune push`."""
    print_result(push_archive(options.archive, options.repository, public=options.public))
