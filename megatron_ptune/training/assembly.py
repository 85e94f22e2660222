"""From a plan to a tuner: the ranks join, load their weights and start the prompts."""

import numpy as np

from megatron_ptune.backbones.graph_runner import CudaGraphRunner, most_work
from megatron_ptune.backbones.kernel_choice import settle_graphs, settle_runtime
from megatron_ptune.backbones.weight_loading import load_stage
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.objectives.choice import objective_for
from megatron_ptune.parallel.microbatches import configure_microbatches
from megatron_ptune.parallel.world import World
from megatron_ptune.planning.defaults import settle_scales
from megatron_ptune.planning.restore import encoder_to_continue
from megatron_ptune.planning.run_plan import Plan
from megatron_ptune.prompts.initializer import PromptInitializer
from megatron_ptune.prompts.table import PromptTable
from megatron_ptune.specs.prompt import EMBEDDINGS, HEAD_BIAS, HEAD_WEIGHT, Prompt, check_fits
from megatron_ptune.storage.archive import BackboneRecord, StoredTask
from megatron_ptune.storage.checkpoint import Checkpoint
from megatron_ptune.storage.matching import check_backbone, record_backbone
from megatron_ptune.training.train_step import TrainStep


def assemble_tuner(
    plan: Plan, world: World, resumed: Checkpoint | None = None
) -> tuple[TrainStep, BackboneRecord]:
    config, model, architecture = plan.config, plan.config.model, plan.backbone.architecture
    runtime = settle_runtime(config, architecture, world, resumed.config if resumed else None)
    stage, fingerprint = load_stage(
        plan.backbone.pretrained, architecture, plan.backbone.stages[world.pipeline.rank], runtime
    )
    backbone = record_backbone(plan.backbone.folder, architecture, fingerprint)
    if plan.restored is not None:
        check_backbone(plan.restored.backbone, backbone, insist=model.allow_other_backbone)

    starts, old = PromptInitializer(stage, plan.tokenizer), _old_prompts(plan)
    if model.prompt_depths:
        settle_scales(config, architecture, starts.embedding_rms, plan.frame_widths, old.values())
    table = PromptTable(model, starts(model, old, plan.frame_widths), world)
    if encoder := encoder_to_continue(model, plan.restored):
        table.load_whole({f"encoder.{name}": x for name, x in encoder.weights.joined().items()})

    assert model.micro_batch_size is not None
    configure_microbatches(world, model.global_batch_size, model.micro_batch_size)
    objective = objective_for(stage, model, model.prompt_depths)
    if settle_graphs(model, runtime, has_speech=bool(plan.frame_widths)):
        objective.model.replayer = CudaGraphRunner(stage, most_work(runtime))
    return TrainStep(config, table, objective, world), backbone


def _old_prompts(plan: Plan) -> dict[str, Prompt]:
    """For each new task that starts from a stored one, what it starts from."""
    model, prompts = plan.config.model, {}
    for task in model.new_templates:
        if plan.restored and task.init_from_task:
            old = plan.restored.tasks[task.init_from_task]
            check_fits(task.init_from_task, old.prompt, plan.backbone.architecture)
            inputs = {EMBEDDINGS: old.arrays["inputs"]} if model.has_prompt_encoder else {}
            kept = {key: x for key, x in old.prompt.items() if key not in (HEAD_WEIGHT, HEAD_BIAS)}
            prompts[task.taskname] = kept | inputs | _head_for(task, old)
    return prompts


def _head_for(task: TaskConfig, old: StoredTask) -> Prompt:
    """The old head's rows for the classes that it knows, and zeros for the others."""
    if not (task.has_head and task.objective == old.template.objective):
        return {}
    rows, head = {label: row for row, label in enumerate(old.template.choice_list)}, {}
    for name in (HEAD_WEIGHT, HEAD_BIAS):
        known = old.arrays[name]
        head[name] = np.stack(
            [known[rows[x]] if x in rows else 0 * known[0] for x in task.choice_list]
        )
    return head
