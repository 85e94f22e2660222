"""The run on one rank: step, validate, and at the end write the prompts."""

import time
from typing import Any

from megatron_ptune.backbones.backbone import Backbone
from megatron_ptune.config.checks import settings_without_effect
from megatron_ptune.config.schema import Config
from megatron_ptune.console import notice, say
from megatron_ptune.parallel.world import World, choose_device, join_world
from megatron_ptune.prompts.table import stack_prompts
from megatron_ptune.storage.archive import write_archive
from megatron_ptune.storage.run_folder import RunFolder
from megatron_ptune.training.assembly import assemble_tuner
from megatron_ptune.training.plan import Plan, plan_run
from megatron_ptune.training.progress import TrainingProgress, show_start, show_validation
from megatron_ptune.training.schedule import learning_rate
from megatron_ptune.training.validation import validate


def run_on_this_rank(config: Config, backbone: Backbone) -> None:
    for sentence in settings_without_effect(config, backbone.architecture.has_encoder):
        notice(sentence)
    device = choose_device(config.trainer.accelerator)
    plan = plan_run(config, backbone)
    world = join_world(backbone.layout, device)
    folder = RunFolder(config.run_folder)
    if world.is_leader:
        folder.create()
    Loop(plan, world, folder).run()


class Loop:
    def __init__(self, plan: Plan, world: World, folder: RunFolder) -> None:
        self._plan, self._world, self._folder = plan, world, folder
        self._tuner = assemble_tuner(plan, world)
        self._step = self._consumed_samples = 0

    def run(self) -> None:
        plan = self._plan
        show_start(plan, self._world.device.type)
        if self._world.is_leader:
            self._folder.write_config(plan.config)
        if not plan.total_steps:
            self._validate()
        with TrainingProgress(plan.total_steps, plan.config.trainer.log_every_n_steps) as progress:
            while self._step < plan.total_steps:
                samples_before = self._consumed_samples
                self._train(progress)
                if plan.validates_after(self._step, samples_before, self._consumed_samples):
                    self._validate()
        prompts = self._tuner.table.finished()
        if self._world.is_leader:
            write_archive(self._folder.archive, plan.config, prompts)
        say(f"wrote {self._folder.archive}")

    def _train(self, progress: TrainingProgress) -> None:
        plan, started = self._plan, time.perf_counter()
        rows = [plan.training_rows[index] for index in plan.sampler.batch(self._consumed_samples)]
        lr = learning_rate(plan.config.model.optim, self._step, plan.total_steps)
        self._step += 1
        self._consumed_samples += len(rows)
        result = self._tuner.step(rows, self._step, lr)
        tokens, seconds = sum(map(len, rows)), time.perf_counter() - started
        line = {
            "train_loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "consumed_samples": self._consumed_samples,
            "tokens": tokens,
            "step_seconds": seconds,
        }
        if plan.config.trainer.precision == "16":
            line["loss_scale"] = result.loss_scale
        if not result.applied:
            line["skipped"] = True
        self._log(line)
        progress.show_step(self._step, result.loss, tokens, seconds)

    def _validate(self) -> None:
        plan, tuner = self._plan, self._tuner
        prompts = stack_prompts(tuner.table.finished())
        scores = validate(
            plan.config.model, tuner.objective, plan.validation_rows, prompts, self._world
        )
        self._log(scores)
        show_validation(self._step, scores)

    def _log(self, line: dict[str, Any]) -> None:
        if self._world.is_leader:
            self._folder.log({"step": self._step} | line)
