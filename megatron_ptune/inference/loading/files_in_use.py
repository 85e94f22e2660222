"""The files that an archive or a loaded model stands on, which no output may replace."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from megatron_ptune.formats.config_files.named_files import (
    function_files,
    matching_files,
    quoted_files,
    whole_paths,
)
from megatron_ptune.formats.storage.archive import Archive
from megatron_ptune.formats.storage.overwriting import FilesInUse
from megatron_ptune.formats.storage.run_folder import RunFolder
from megatron_ptune.inference.loading.model_plan import ModelPlan
from megatron_ptune.pretrained.opening import BASE_SEPARATOR


def files_of_model(plan: ModelPlan, inputs: Iterable[str] = ()) -> FilesInUse:
    """Returns what a model is loaded from and was made from, and what `inputs` match."""
    read = (*matching_files([*inputs, *plan.audio_shards]), *filter(None, [plan.path]))
    in_use = FilesInUse(inputs=read) | _model_files([plan.backbone.folder.lasting_name])
    if plan.archive is None or plan.path is None:
        return in_use
    return in_use | files_behind(plan.archive, plan.path)


def files_behind(archive: Archive, path: Path) -> FilesInUse:
    """Returns what the prompts at `path` were made from, as far as they and their run know."""
    own_files = [task.tuning.model_dump() for task in archive.tasks.values()]
    run_inputs = quoted_files({"task_templates": own_files})
    with suppress(AttributeError, TypeError):  # provenance is never validated
        model = archive.provenance.get("model", {})
        run_inputs += quoted_files(model) + function_files(model)
    real = path.expanduser().resolve()
    # A run's folder itself, or that of its archive or of its checkpoint.
    for folder in (real, *real.parents[:2]):
        run_inputs += whole_paths(RunFolder(folder).origins().inputs)
    names = [archive.backbone.name, archive.speech_encoder, *archive.tokenizer_source.values()]
    return FilesInUse(run_inputs=tuple(run_inputs)) | _model_files(names)


def _model_files(names: Iterable[str]) -> FilesInUse:
    """Returns the files of these models. A name on the hub stands for none."""
    parts = (part for name in names for part in (name, *name.split(BASE_SEPARATOR)))
    return FilesInUse(models=tuple(whole_paths(parts)))
