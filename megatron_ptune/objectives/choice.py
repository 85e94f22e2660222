"""The objective that suits a backbone."""

from collections.abc import Mapping

from megatron_ptune.backbones.stage import Stage
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.task import Depth
from megatron_ptune.objectives.base import Objective
from megatron_ptune.objectives.reading import ReadingObjective
from megatron_ptune.objectives.text import TextObjective
from megatron_ptune.prompts.prompted_stage import PromptedStage


def objective_for(stage: Stage, model: ModelConfig, depths: Mapping[str, Depth]) -> Objective:
    prompted = PromptedStage(stage, model, depths)
    if stage.architecture.generates:
        return TextObjective(prompted)
    return ReadingObjective(prompted, model.task_templates)
