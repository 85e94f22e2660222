"""Writing questions about a teacher's text, for a distilled task that has no training rows."""

import gc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from megatron_ptune.config.specs.execution import KernelRequest, Placement
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.loading import read_records
from megatron_ptune.data.records import Problems
from megatron_ptune.data.spool import spooled
from megatron_ptune.formats.storage.run_folder import RunFolder
from megatron_ptune.inference.loading.model_loading import load_prompted_stage
from megatron_ptune.inference.predict.predictor import Predictor
from megatron_ptune.inference.teacher.document import Document
from megatron_ptune.parallel.group import Group
from megatron_ptune.training.plan.job import Job
from megatron_ptune.utils.errors import counted
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_Rows = list[dict[str, Any]]


def write_questions(
    documents: Iterable[Document],
    job: Job,
    kernels: KernelRequest,
    placement: Placement,
    ranks: Group,
    *,
    resumes: bool,
) -> dict[str, str]:
    """Return each task's file of questions. One that the run's folder has is reused, with edits."""
    files, folder = {}, job.folder
    for document in documents:
        path = folder.questions(document.key)
        if resumes and ranks.rank == 0 and not path.exists():
            path = _earlier_questions(document, folder) or path
        is_there = ranks.rank == 0 and path.exists()
        rows = ranks.broadcast_object(_read(str(path)) if is_there else None)
        if rows is None:
            logger.info(f"writing questions about the text of {document.task.name}")
            rows = _write(document, job, kernels, placement)
            gc.collect()  # training loads the weights again, and divides the layers otherwise
            torch.cuda.empty_cache()
            if ranks.rank == 0:
                folder.write_rows(path, rows)
        logger.info(f"{counted(len(rows), 'model-written question')}: {path}")
        # Only the leader needs to see the folder.
        own = str(path) if ranks.rank == 0 else spooled("questions", rows, job.cache_folder)
        files[document.task.name] = own
    return files


def _earlier_questions(document: Document, folder: RunFolder) -> Path | None:
    """Return the document's newest file, for a run whose release made its key in another way."""
    paths = folder.all_questions()
    return next((x for x in paths if any(map(document.has_row, _read(str(x))))), None)


def _read(path: str) -> _Rows:
    problems = Problems()
    rows = [dict(record.fields) for record in read_records(FileSource(path), (), problems)]
    problems.raise_if_any()
    return rows


def _write(document: Document, job: Job, kernels: KernelRequest, placement: Placement) -> _Rows:
    model, _ = load_prompted_stage(document.backbone, placement, kernels, job.external_encoder, [])
    tasks = [document.task.untuned()]
    predictor = Predictor(model, document.tokenizer, tasks, {}, kernels.kv_cache_tokens)
    return document.write_rows(predictor)
