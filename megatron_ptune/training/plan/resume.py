"""Refusing to resume a run that has changed. The marks on the specs' fields say what may change."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from megatron_ptune.config.specs.marks import fixed_settings
from megatron_ptune.data.examples import Examples
from megatron_ptune.formats.storage.archive import Archive, StoredTask
from megatron_ptune.formats.storage.checkpoint import Checkpoint
from megatron_ptune.formats.storage.manifest import newer_release_error
from megatron_ptune.formats.storage.matching import differ_in_dense, speech_fingerprints
from megatron_ptune.formats.storage.run_folder import FolderTakenError
from megatron_ptune.tasks.objective import OBJECTIVES, private_keys
from megatron_ptune.training.plan.run_plan import RunPlan, RunRecord
from megatron_ptune.utils.nested import flattened


def digest_inputs(
    training: Examples, validation: Examples, restored: Archive | None
) -> dict[str, str]:
    """Returns digests of the content of a run's inputs, so that their files may move."""
    digests = {
        "the training data": training.summary(),
        "the validation data": validation.summary(),
    }
    if restored is not None:
        digest = hashlib.sha256()
        for task in restored.tasks.values():
            for _, array in sorted(task.arrays.items()):
                digest.update(array.tobytes())
        digests["the restored archive"] = digest.hexdigest()[:16]
    return digests


def check_plan_resumes(checkpoint: Checkpoint, plan: RunPlan) -> None:
    """Refuse any change to the run that can be known before the weights are loaded."""
    before, settings = checkpoint.state.identity, fixed_settings(plan)
    known = {key: x for key, x in settings.items() if x is not None or key not in plan.chosen}
    names = [name for name in plan.record.tasks if name in checkpoint.archive.tasks]
    earlier = [checkpoint.archive.tasks[name] for name in names]
    tasks = [plan.record.tasks[name] for name in names]
    causes = _differences(before.settings, known) + _differences(
        _task_settings(map(_before_rows, earlier)), _task_settings(map(_before_rows, tasks))
    )
    # A changed template changes the rows, and changed rows other settings: name the first cause.
    differences = (
        causes
        or _differences(_target_settings(earlier), _target_settings(tasks))
        or _differences(before.digests, plan.digests)
        or _differences(_task_settings(earlier), _task_settings(tasks))
    )
    _refuse_if_any(differences, checkpoint, plan)
    keys = settings.keys() | flattened(plan.record.config).keys()
    for key, value in before.settings.items():
        if key not in keys and value is not None:
            raise newer_release_error(plan.output.folder, f"the setting {key}")


def check_run_resumes(checkpoint: Checkpoint, plan: RunPlan, record: RunRecord) -> None:
    """Refuse other weights, or a change to a setting that follows from them."""
    earlier, backbone = checkpoint.archive.backbone, record.archive.backbone
    key = "the backbone's fingerprint"
    before = checkpoint.state.identity.settings | {key: earlier.fingerprint}
    now = record.identity.settings | {key: backbone.fingerprint}
    if differ_in_dense(earlier, backbone):
        key = "the fingerprint of the backbone's Dense modules"
        before[key], now[key] = earlier.dense_fingerprint, backbone.dense_fingerprint
    if heard := speech_fingerprints(checkpoint.archive.tasks.values()):
        key = "the speech encoder's fingerprint"
        before[key] = ", ".join(sorted(heard))
        now[key] = ", ".join(sorted(speech_fingerprints(record.archive.tasks.values())))
    _refuse_if_any(_differences(before, now), checkpoint, plan)


def _task_settings(tasks: Iterable[StoredTask]) -> dict[str, Any]:
    """Returns the tasks' fixed settings. A checkpoint's are derived from the specs it holds."""
    settings: dict[str, Any] = {}
    for task in tasks:
        section = repr(task.spec.name)
        settings |= fixed_settings(task.spec, section)
        free = OBJECTIVES[task.spec.objective].free_options
        settings |= {f"{section}.{k}": x for k, x in task.spec.options.items() if k not in free}
        settings[f"{section}.init_from_task"] = task.tuning.init_from_task
    return settings


def _before_rows(task: StoredTask) -> StoredTask:
    """Returns the task without what may follow from its rows."""
    return replace(task, spec=replace(task.spec, choices=(), tokens_to_generate=None))


def _target_settings(tasks: Iterable[StoredTask]) -> dict[str, Any]:
    """Returns what decides the rows' targets, which they get only after they are digested."""
    settings: dict[str, Any] = {}
    for task in tasks:
        settings |= OBJECTIVES[task.spec.objective].target_settings(task.spec)
    return settings


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Returns a line for each change. A setting that the checkpoint lacks was off."""
    differences = []
    for key, value in now.items():
        earlier = before.get(key)
        if earlier == value or not (value or key in before):
            continue
        if key.rpartition(".")[2] in private_keys():
            differences.append(f"{key} is now another text")
        else:
            differences.append(f"{key} was {earlier!r} and is now {value!r}")
    return differences


def _refuse_if_any(differences: list[str], checkpoint: Checkpoint, plan: RunPlan) -> None:
    if not differences:
        return
    key = "model.language_model_path"
    moved = _differences(
        {key: checkpoint.archive.backbone.name}, {key: plan.backbone.folder.lasting_name}
    )
    listed = "".join(f"\n  {difference}" for difference in differences + moved)
    raise FolderTakenError(
        f"{plan.output.folder} holds another run, now at step "
        f"{checkpoint.state.progress.step}:{listed}\nUndo the change to resume it, choose another "
        "exp_manager.explicit_log_dir, or add --restart to set it aside."
    )
