"""From a plan to a tuner: the ranks join, load their weights and start the prompts."""

import torch

from megatron_ptune.backbones.loading import load_stage
from megatron_ptune.backbones.recompute import Recompute
from megatron_ptune.backbones.runtime import settle_runtime
from megatron_ptune.objectives.text import TextObjective
from megatron_ptune.parallel.microbatches import configure_microbatches
from megatron_ptune.parallel.world import World
from megatron_ptune.prompts.initialisation import Vocabulary, initial_inputs
from megatron_ptune.prompts.table import PromptTable, prompt_offsets
from megatron_ptune.training.defaults import settle_rate
from megatron_ptune.training.plan import Plan
from megatron_ptune.training.tuner import Tuner


def assemble_tuner(plan: Plan, world: World) -> Tuner:
    config, model, architecture = plan.config, plan.config.model, plan.backbone.architecture
    stage = load_stage(plan.backbone, settle_runtime(config, world))
    stage.recompute = Recompute(
        model.activations_checkpoint_granularity,
        model.activations_checkpoint_method,
        model.activations_checkpoint_num_layers,
    )

    inputs, typical_entry = {}, 0.0
    if model.virtual_prompt_style != "no-prompts":
        if world.is_first_stage:
            vocabulary = Vocabulary(
                plan.tokenizer,
                architecture.vocab_size,
                lambda ids: stage.word_vectors(torch.tensor(ids, device=world.device)).cpu(),
            )
            inputs = initial_inputs(model, vocabulary, architecture.hidden_size)
            typical_entry = vocabulary.typical_entry()
        settle_rate(model, world.everyone.agree(typical_entry))

    lengths = {task.taskname: task.total_virtual_tokens for task in model.task_templates}
    offsets = prompt_offsets({task: lengths[task] for task in model.new_tasks})
    assert model.micro_batch_size is not None
    configure_microbatches(world, model.global_batch_size, model.micro_batch_size)
    objective = TextObjective(stage, offsets, share_prefix=model.share_prefix)
    return Tuner(config, PromptTable(model, inputs, world), objective, world)
