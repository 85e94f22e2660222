"""`ptune import` and `ptune export`."""

import logging
from argparse import Namespace
from pathlib import Path

from megatron_ptune.cli.commands import all_overrides
from megatron_ptune.cli.prompts import free_output
from megatron_ptune.utils.errors import UserError

logger = logging.getLogger(__name__)


def import_(options: Namespace) -> None:
    from megatron_ptune.interop.importing import import_prompts
    from megatron_ptune.storage.archive import write_archive

    output = free_output(options)
    archive = import_prompts(_source(options), all_overrides(options), options.task)
    write_archive(output, archive)
    logger.info(f"wrote {output}, for {archive.backbone.name}")
    for name, task in archive.tasks.items():
        logger.info(f"  {name}: {task.template.summary!r}")


def export(options: Namespace) -> None:
    from megatron_ptune.interop.exporting import Exporter
    from megatron_ptune.planning.model_plan import open_tuned

    source, output = open_tuned(_source(options), all_overrides(options)), Path(options.output)
    assert source.tokenizer is not None
    if source.path is not None and output.expanduser().resolve() == source.path.resolve():
        raise UserError(f"The output {output} would replace the archive. Name another.")
    exporter = Exporter(source.config.model, source.backbone, source.tokenizer, source.prompts)
    written = exporter.write(options.format, output.expanduser(), options.task, force=options.force)
    logger.info(f"wrote {', '.join(map(str, written))}")


def _source(options: Namespace) -> str:
    if len(options.words) != 1:
        raise UserError("Give one file or folder to read, and --output.")
    return str(options.words[0])
