"""Saving and restoring a run's state, each task's best prompt included."""

import math
from dataclasses import replace

from megatron_ptune.config.experiment import CheckpointConfig
from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.formats.storage.checkpoint import Checkpoint
from megatron_ptune.formats.storage.run_folder import RunFolder
from megatron_ptune.formats.storage.stored_schema import (
    LossScaleRecord,
    Progress,
    RunState,
    TuningRecord,
)
from megatron_ptune.kernels.budgets import FLOAT32
from megatron_ptune.training.plan.run_plan import RunRecord
from megatron_ptune.training.selection import best_steps, steps_to_keep
from megatron_ptune.training.snapshot import check_finite, gather_shards, load_shards
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.utils.errors import DivergedError

# A parameter, AdamW's two moments, and two finished prompts where the parameter is the prompt.
_COPIES_IN_A_CHECKPOINT = 5
_UNSCALED = LossScaleRecord(value=1, clean_steps=0, overflows=0)


class Checkpointer:
    """Saves and restores a run. Every rank calls each method, and the leader alone writes."""

    def __init__(
        self, folder: RunFolder, rule: CheckpointConfig, record: RunRecord, train_step: TrainStep
    ) -> None:
        self._folder, self._rule, self._record = folder, rule, record
        self._train_step, self._world = train_step, train_step.world
        self._best_prompts: dict[str, Prompt] = {}

    def restore(self, checkpoint: Checkpoint) -> Progress:
        self._best_prompts = checkpoint.best_prompts
        load_shards(self._train_step, checkpoint.shards)
        loss_scale = self._train_step.loss_scale
        if loss_scale is not None and checkpoint.state.precision == self._record.kernels.precision:
            loss_scale.restore(checkpoint.state.loss_scale)
        return checkpoint.state.progress

    def save(self, progress: Progress) -> None:
        """Write a checkpoint, and keep each prompt whose validation is its task's best so far."""
        prompts, shards = self._last_prompts(), gather_shards(self._train_step)
        for task, prompt in prompts.items():
            if best_steps(progress.validations, self._rule, task)[:1] == [progress.step]:
                self._best_prompts[task] = prompt
        if shards is None:
            return
        record, loss_scale = self._record, self._train_step.loss_scale
        state = RunState(
            progress=progress,
            identity=record.identity,
            precision=record.kernels.precision,
            matmul=record.kernels.matmul,
            loss_scale=_UNSCALED if loss_scale is None else loss_scale.record(),
            sharding=shards.sharding,
        )
        tasks = {
            name: self._tuned(task, prompts.get(name, {}), progress.step, progress)
            for name, task in record.archive.tasks.items()
        }
        archive, store = replace(record.archive, tasks=tasks), self._folder.checkpoints
        self._folder.sync_metrics()
        store.save(Checkpoint(archive, state, shards, self._best_prompts))
        store.keep_only(steps_to_keep(store.steps(), progress.validations, self._rule))

    def final_tasks(self, progress: Progress) -> dict[str, StoredTask]:
        """Returns each task with its best prompt, or its last if it has none or that is wanted."""
        last_prompts, tasks = self._last_prompts(), {}
        for name, task in self._record.archive.tasks.items():
            prompt, step = last_prompts.get(name, {}), progress.step
            if self._rule.save_best_model and name in self._best_prompts:
                prompt = self._best_prompts[name]
                step = best_steps(progress.validations, self._rule, name)[0]
            tasks[name] = self._tuned(task, prompt, step, progress)
        return tasks

    def bytes_needed(self) -> int:
        """Returns about the most that this run has on disk at once. Only the leader asks."""
        archive, world = self._record.archive, self._world
        table = self._train_step.table
        numbers = sum(math.prod(x.shape) for specs in table.specs.values() for x in specs.values())
        encoder = world.tensor.size * sum(x.nbytes for x in table.encoder.parameters())
        buffers = world.pipeline.size * sum(x.nbytes for x in table.buffers())
        trained = FLOAT32 * numbers + encoder
        checkpoint = _COPIES_IN_A_CHECKPOINT * trained + buffers + len(archive.tokenizer.definition)
        to_come = max(1, self._rule.save_top_k + 2 - len(self._folder.checkpoints.steps()))
        return (to_come + 1) * checkpoint

    def _last_prompts(self) -> dict[str, Prompt]:
        prompts = self._train_step.table.finished()
        return {task: check_finite(prompt, DivergedError) for task, prompt in prompts.items()}

    def _tuned(self, task: StoredTask, prompt: Prompt, step: int, progress: Progress) -> StoredTask:
        scores = progress.validations.get(step, {}).get("tasks", {}).get(task.spec.name, {})
        values = task.tuning.model_dump() | {"step": step, "validation": scores}
        values["has_default_rates"] = self._record.has_open_rates and not progress.rate_changes.cuts
        tuning = TuningRecord.model_validate(values)
        return replace(task, tuning=tuning, arrays=dict(prompt))
