"""What makes a run this run: a checkpoint is resumed only if none of it has changed."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

from megatron_ptune.config.data_section import FRAMING_KEYS
from megatron_ptune.config.schema import Config
from megatron_ptune.data.examples import Examples
from megatron_ptune.storage.archive import Archive
from megatron_ptune.storage.checkpoint import Checkpoint
from megatron_ptune.storage.run_folder import FolderTakenError

_SETTINGS = (
    "model.seed",
    "model.speech_encoder",
    "model.virtual_prompt_style",
    "model.new_tasks",
    "model.existing_tasks",
    "model.prompt_tuning",
    "model.p_tuning",
    "model.global_batch_size",
    "model.rampup_batch_size",
    "model.optim",
    "model.data.shuffle",
    "model.data.train_weights",
    *(f"model.data.{key}" for key in FRAMING_KEYS),
    "trainer.gradient_clip_val",
    "exp_manager.checkpoint_callback_params.monitor",
    "exp_manager.checkpoint_callback_params.mode",
)
# Their rules read the precision and the run's length, which may change: the first choice stands.
_CHOSEN = (
    "model.optim.lr",
    "model.optim.module_lr",
    "model.optim.sched.warmup_steps",
    "model.p_tuning.output_scale",
    "model.prompt_tuning.start_scale",
    "trainer.gradient_clip_val",
)


def inherit_defaults(config: Config, checkpoint: Checkpoint | None) -> list[str]:
    """Take over what the run chose for itself before. Returns the keys that it chooses."""
    open_keys = [key for key in _CHOSEN if _get(config, key) is None]
    if checkpoint is None:
        return open_keys
    optim = config.model.optim
    optim.name = optim.name or checkpoint.config.model.optim.name
    earlier = {task.taskname: task for task in checkpoint.config.model.new_templates}
    for task in config.model.new_templates:
        # A chat template may write today's date.
        old = earlier.get(task.taskname, task)
        if task.is_chat and (task.system is None) == (old.system is None):
            task.chat_format = task.chat_format or old.chat_format
    model, before = config.model, checkpoint.config.model
    if model.starts_from_words and before.starts_from_words and model.new_tasks == before.new_tasks:
        methods, texts = (
            getattr(model.prompt_tuning, f"new_prompt_init_{x}") for x in ("methods", "text")
        )
        for number in (number for number, method in enumerate(methods) if method == "auto"):
            methods[number], texts[number] = before.start_of(model.new_tasks[number])
    for key in set(open_keys) & set(checkpoint.state.chosen):
        section, _, name = key.rpartition(".")
        setattr(_get(config, section), name, _get(checkpoint.config, key))
    return sorted({*open_keys, *checkpoint.state.chosen})


def digest_inputs(
    training: Examples, validation: Examples, archive: Archive | None
) -> dict[str, str]:
    """By content, so that files may move."""
    digests = {
        "the training data": f"{len(training):,} rows, {training.digest()}",
        "the validation data": f"{len(validation):,} rows, {validation.digest()}",
    }
    if archive is not None:
        arrays = (a for task in archive.tasks.values() for _, a in sorted(task.arrays.items()))
        digests["the restored archive"] = _digest(array.tobytes() for array in arrays)
    return digests


def check_same_run(
    checkpoint: Checkpoint, config: Config, digests: dict[str, str], fingerprint: str | None = None
) -> None:
    """Without a fingerprint, this checks what can be known before the weights are loaded."""
    before, now = _settings(checkpoint.config), _settings(config)
    if fingerprint is None:
        now |= {key: before[key] for key in _CHOSEN if now[key] is None}
    if fingerprint is not None:
        before["the backbone's fingerprint"] = checkpoint.state.backbone.fingerprint
        now["the backbone's fingerprint"] = fingerprint
    # A changed template changes the rows too, and is the more useful thing to name.
    differences = _differences(before, now) or _differences(checkpoint.state.digests, digests)
    if differences:
        if checkpoint.config.model.language_model_path != config.model.language_model_path:
            key = "model.language_model_path"
            differences += _differences(
                {key: _get(checkpoint.config, key)}, {key: _get(config, key)}
            )
        raise FolderTakenError(
            f"{config.run_folder} holds another run, now at step {checkpoint.state.progress.step}:"
            + "".join(f"\n  {difference}" for difference in differences)
            + "\nUndo the change to resume it, choose another exp_manager.explicit_log_dir, or add "
            "--restart to set it aside."
        )


def _settings(config: Config) -> dict[str, Any]:
    values = config.model_dump(mode="json")
    chosen = {key: reduce(dict.__getitem__, key.split("."), values) for key in _SETTINGS}
    for task in config.model.new_templates:
        chosen[f"{task.taskname!r}"] = task.model_dump(
            exclude={"train_ds", "validation_ds", "test_ds", "total_virtual_tokens"}
        )
    return dict(_flattened("", chosen))


def _flattened(prefix: str, values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(f"{prefix}{key}.", value)
        else:
            yield prefix + key, value


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in now.items()
        if before.get(key, value) != value
    ]


def _get(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()[:16]
