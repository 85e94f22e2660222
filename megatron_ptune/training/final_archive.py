"""What a finished run leaves: its archive, its private texts, and any export for NeMo."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from megatron_ptune.config.specs.prompt import EMBEDDINGS, ENCODER_INPUTS
from megatron_ptune.formats.exporting import export_prompts
from megatron_ptune.formats.format import Export
from megatron_ptune.formats.storage.archive import StoredEncoder, StoredTask, write_archive
from megatron_ptune.formats.storage.archive_editing import of_own_tasks
from megatron_ptune.formats.storage.private_texts import split_off_texts
from megatron_ptune.formats.storage.run_folder import RunFolder
from megatron_ptune.formats.storage.shards import Shards
from megatron_ptune.training.plan.run_plan import RunPlan, RunRecord


def write_final_archive(
    folder: RunFolder,
    plan: RunPlan,
    record: RunRecord,
    tasks: Mapping[str, StoredTask],
    shards: Shards,
) -> None:
    """Write the archive of the existing tasks and these new ones, on the leader."""
    if record.encoder is not None:
        encoder = StoredEncoder(record.encoder, shards.within("parameters/encoder."))
        tasks = {
            name: _with_encoder(
                task, encoder, shards.ranks[0][f"parameters/prompts.{n}.{EMBEDDINGS}"]
            )
            for n, (name, task) in enumerate(tasks.items())
        }
    tasks = {**plan.existing_tasks, **tasks}
    archive = of_own_tasks(replace(record.archive, tasks=tasks, provenance=record.public_config))
    bare, texts = split_off_texts(archive)
    for name, text in texts.items():
        folder.write(folder.path / name, text)
    if plan.output.archives_private_texts and texts:
        write_archive(folder.archive, archive, folder.readers)
    else:
        write_archive(folder.archive, bare)
    if plan.output.nemo_path is not None:
        export = Export(
            tasks=[task for task in archive.tasks.values() if task.arrays],
            backbone=plan.backbone,
            tokenizer=plan.tokenizer,
            provenance=archive.provenance,
            tuned_on=archive.backbone,
            weight_format=plan.kernels.weight_format,
        )
        export_prompts("nemo", export, plan.output.nemo_path, force=True)


def _with_encoder(task: StoredTask, encoder: StoredEncoder, inputs: NDArray[Any]) -> StoredTask:
    return replace(task, arrays=task.arrays | {ENCODER_INPUTS: inputs}, encoder=encoder)
