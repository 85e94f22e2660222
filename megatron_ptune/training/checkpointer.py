"""What a run keeps: metrics, checkpoints, each task's best prompt, and at the end the archive."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_ptune.interop.exporting import Exporter
from megatron_ptune.parallel.world import World
from megatron_ptune.planning.run_plan import Plan
from megatron_ptune.specs.prompt import EMBEDDINGS, Prompt
from megatron_ptune.storage.archive import (
    Archive,
    BackboneRecord,
    StoredEncoder,
    StoredTask,
    TaskRecord,
    write_archive,
)
from megatron_ptune.storage.checkpoint import Checkpoint, Progress, RunState
from megatron_ptune.storage.run_folder import RunFolder
from megatron_ptune.storage.shards import Shards
from megatron_ptune.training.optim.loss_scale import LossScale
from megatron_ptune.training.report import render_report
from megatron_ptune.training.selection import best_steps, steps_to_keep
from megatron_ptune.training.snapshot import check_finite, gather_shards, load_shards
from megatron_ptune.training.train_step import TrainStep
from megatron_ptune.training.validator import Comparison
from megatron_ptune.utils.text_files import with_nulls

# A parameter, AdamW's two moments, and two finished prompts where the parameter is the prompt.
_COPIES_IN_A_CHECKPOINT = 5


class Checkpointer:
    """Every rank calls each method. The leader alone writes, so only it needs the folder."""

    def __init__(
        self,
        plan: Plan,
        tuner: TrainStep,
        backbone: BackboneRecord,
        world: World,
        folder: RunFolder,
    ) -> None:
        self._plan, self._tuner, self._backbone = plan, tuner, backbone
        self._world, self._folder = world, folder
        self._rule = plan.config.exp_manager.checkpoint_callback_params
        self._best_prompts: dict[str, Prompt] = {}
        self.progress = Progress()
        self.log_elsewhere: Callable[[dict[str, Any]], None] = lambda _: None

    def resume(self, checkpoint: Checkpoint) -> None:
        self.progress, self._best_prompts = checkpoint.state.progress, checkpoint.best_prompts
        load_shards(self._tuner, checkpoint.shards, self._world)
        if checkpoint.config.trainer.precision == self._plan.config.trainer.precision:
            scale: dict[str, Any] = checkpoint.state.loss_scale
            self._tuner.loss_scale = LossScale(**scale)

    def bytes_needed(self) -> int:
        """About the most that this run has on disk at once."""
        own = sum(parameter.nbytes for parameter in self._tuner.table.parameters())
        stages = self._world.pipeline.size if self._plan.config.model.is_deep else 1
        checkpoint = _COPIES_IN_A_CHECKPOINT * own * self._world.tensor.size * stages
        to_come = max(1, self._rule.save_top_k + 2 - len(self._folder.checkpoints.steps()))
        return (to_come + 1) * (checkpoint + len(self._plan.tokenizer.spec.definition))

    def log(self, line: dict[str, Any]) -> None:
        if self._world.is_leader:
            line = {"step": self.progress.step} | line
            self._folder.log(line)
            self.log_elsewhere(line)

    def note_validation(self, scores: dict[str, Any]) -> None:
        progress = self.progress
        self.log(scores)
        progress.validations[progress.step] = with_nulls(scores)
        progress.validation_is_due = False
        for task, prompt in self._last_prompts().items():
            if best_steps(progress.validations, self._rule, task)[:1] == [progress.step]:
                self._best_prompts[task] = prompt

    def save_checkpoint(self) -> None:
        plan, store = self._plan, self._folder.checkpoints
        last_prompts = self._last_prompts()
        if (shards := gather_shards(self._tuner, self._world)) is None:
            return
        state = RunState(
            progress=self.progress,
            loss_scale=asdict(self._tuner.loss_scale),
            backbone=self._backbone,
            special_tokens=plan.tokenizer.special,
            digests=plan.digests,
            chosen=plan.chosen,
            sharding=shards.sharding,
        )
        self._folder.sync_metrics()
        store.save(
            Checkpoint(
                plan.config,
                state,
                shards,
                last_prompts,
                self._best_prompts,
                plan.tokenizer.spec.definition,
            )
        )
        store.keep_only(steps_to_keep(store.steps(), self.progress.validations, self._rule))

    def final_prompts(self) -> dict[str, Prompt]:
        """Each task's best prompt, or its last if it has none or the best is not wanted."""
        return self._last_prompts() | (self._best_prompts if self._rule.save_best_model else {})

    def _last_prompts(self) -> dict[str, Prompt]:
        return {task: check_finite(own) for task, own in self._tuner.table.finished().items()}

    def write_test_report(self, report: dict[str, Any]) -> None:
        if self._world.is_leader:
            self._folder.write_test_report(report)

    def write_report(self, comparisons: dict[str, Comparison]) -> None:
        if self._world.is_leader:
            folder, device = self._folder, self._world.device.type
            folder.write_report(
                render_report(self._plan, device, folder.read_metrics(), comparisons)
            )

    def write_archive(self) -> None:
        plan, model = self._plan, self._plan.config.model
        prompts = self.final_prompts()
        if (shards := gather_shards(self._tuner, self._world)) is None:
            return
        tasks = {
            template.taskname: replace(plan.restored.tasks[template.taskname], template=template)
            for template in model.task_templates
            if plan.restored and template.taskname in model.existing_tasks
        }
        tasks |= self._new_tasks(prompts, shards)
        tokenizer = plan.tokenizer
        archive = Archive(
            plan.config, self._backbone, tokenizer.spec.definition, tokenizer.special, tasks
        )
        write_archive(self._folder.archive, archive)
        if model.nemo_path is not None and prompts:
            stored = {name: task.prompt for name, task in tasks.items() if task.arrays}
            templates = [tasks[name].template for name in stored]
            settings = model.model_copy(update={"task_templates": templates})
            exporter = Exporter(settings, plan.backbone, tokenizer, stored)
            exporter.write("nemo", Path(model.nemo_path).expanduser(), None, force=True)

    def _new_tasks(self, prompts: dict[str, Prompt], shards: Shards) -> dict[str, StoredTask]:
        model, validations = self._plan.config.model, self.progress.validations
        encoder = StoredEncoder(model.p_tuning, shards.within("parameters/encoder."))
        tasks = {}
        for index, template in enumerate(model.new_templates):
            name, step = template.taskname, self.progress.step
            if self._rule.save_best_model and name in self._best_prompts:
                step = best_steps(validations, self._rule, name)[0]
            scores = validations.get(step, {}).get("tasks", {}).get(name, {})
            record = TaskRecord(method=model.method, step=step, validation=scores)
            arrays = dict(prompts.get(name, {}))
            if model.has_prompt_encoder:
                arrays["inputs"] = shards.ranks[0][f"parameters/prompts.{index}.{EMBEDDINGS}"]
            tasks[name] = StoredTask(
                template, record, arrays, encoder if model.has_prompt_encoder else None
            )
        return tasks
