"""Preparing a run's rows once its weights are loaded."""

from dataclasses import replace

import numpy as np

from megatron_ptune.data.examples import Examples
from megatron_ptune.inference.target_writer import LoadedBackbone
from megatron_ptune.inference.targets import Targets
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.training.plan.run_plan import RunData, RunPlan


def prepare_targets(
    plan: RunPlan, model: PromptedStage, fingerprint: str | None
) -> tuple[RunData, Targets]:
    """Return the run's rows with the targets that its objectives have the backbone write."""
    loaded = LoadedBackbone(
        model,
        plan.backbone,
        fingerprint,
        plan.tokenizer,
        plan.cache_folder,
        plan.kernels.kv_cache_tokens,
        plan.prompts.stored_starts,
    )
    targets, data = Targets(plan.prompts.tasks.values(), loaded), plan.data
    if not targets:
        return data, targets
    targets.prepare("training", _sampled_rows(plan))
    targets.prepare("validation", data.validation, plan.validation_batch)
    targets.prepare("test", data.test, plan.validation_batch)
    data = replace(
        data,
        training=data.training.completed_by(targets.complete),
        validation=data.validation.completed_by(targets.complete),
        test=data.test.completed_by(targets.complete),
    )
    return data, targets


def _sampled_rows(plan: RunPlan) -> Examples:
    """Return the training rows that the run meets, which are few if it is short."""
    data = plan.data
    is_met, left = np.zeros(len(data.training), bool), len(data.training)
    for numbers in data.coming_batches(0, plan.loop.schedule.total_steps):
        left -= len({number for number in numbers if not is_met[number]})
        is_met[numbers] = True
        if not left:
            break
    return data.training.where(is_met)
