"""From a plan to a tuner: the ranks join, load their weights and start the prompts."""

import torch
from torch import Tensor

from megatron_ptune.backbones.loading import load_stage
from megatron_ptune.backbones.recompute import Recompute
from megatron_ptune.backbones.runtime import settle_runtime
from megatron_ptune.objectives.text import TextObjective
from megatron_ptune.parallel.microbatches import configure_microbatches
from megatron_ptune.parallel.world import World
from megatron_ptune.prompts.initialisation import Vocabulary, initial_inputs
from megatron_ptune.prompts.table import PromptTable, prompt_offsets
from megatron_ptune.storage.archive import BackboneRecord
from megatron_ptune.storage.checkpoint import Checkpoint
from megatron_ptune.storage.matching import check_backbone, record_backbone
from megatron_ptune.training.defaults import settle_rate
from megatron_ptune.training.plan import Plan
from megatron_ptune.training.restore import encoder_to_continue
from megatron_ptune.training.tuner import Tuner


def assemble_tuner(
    plan: Plan, world: World, resumed: Checkpoint | None = None
) -> tuple[Tuner, BackboneRecord]:
    config, model, architecture = plan.config, plan.config.model, plan.backbone.architecture
    runtime = settle_runtime(config, architecture, world, resumed.config if resumed else None)
    stage, fingerprint = load_stage(plan.backbone, runtime)
    backbone = record_backbone(plan.backbone, fingerprint)
    if plan.restored is not None:
        check_backbone(plan.restored.backbone, backbone, insist=model.allow_other_backbone)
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
            inputs = initial_inputs(model, vocabulary, architecture.hidden_size, _old_starts(plan))
            typical_entry = vocabulary.typical_entry()
        settle_rate(model, world.everyone.agree(typical_entry))

    table = PromptTable(model, inputs, world)
    if table.tasks and (encoder := encoder_to_continue(model, plan.restored)):
        table.load_whole({f"encoder.{name}": x for name, x in encoder.weights.joined().items()})

    offsets = prompt_offsets({t.taskname: t.total_virtual_tokens for t in model.new_templates})
    assert model.micro_batch_size is not None
    configure_microbatches(world, model.global_batch_size, model.micro_batch_size)
    objective = TextObjective(stage, offsets, share_prefix=model.share_prefix)
    return Tuner(config, table, objective, world), backbone


def _old_starts(plan: Plan) -> dict[str, Tensor]:
    """For each new task that starts from a stored one, the stored vectors."""
    model = plan.config.model
    kind = "inputs" if model.has_prompt_encoder else "embeddings"
    return {
        task.taskname: torch.tensor(plan.restored.tasks[task.init_from_task].arrays[kind])
        for task in model.new_templates
        if plan.restored and task.init_from_task
    }
