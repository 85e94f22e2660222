"""From a plan to a step that can run: the ranks load their weights and initialise the prompts."""

from dataclasses import dataclass

from megatron_ptune.config.specs.execution import KernelChoice
from megatron_ptune.config.specs.hyperparameters import Hyperparameters
from megatron_ptune.config.specs.prompt import EMBEDDINGS, ENCODER_INPUTS, PROJECTOR, Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.formats.storage.matching import (
    check_backbone,
    record_backbone,
    speech_fingerprints,
)
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.model.graphs.recorder import GraphRecorder, uses_cuda_graphs
from megatron_ptune.model.kernel_selection import build_runtime, choose_for_training
from megatron_ptune.model.loading.weight_loading import load_stage
from megatron_ptune.model.prompts.initializer import PromptInitializer
from megatron_ptune.model.prompts.parts import local_parts
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.model.prompts.table import PromptTable
from megatron_ptune.model.stage import Stage
from megatron_ptune.parallel.world import World
from megatron_ptune.tasks.batch_runner import BatchRunner
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.optim.loss_scale import LossScale
from megatron_ptune.training.plan.run_plan import PromptPlan, RunPlan, RunRecord
from megatron_ptune.training.train_step import TrainStep


@dataclass(frozen=True)
class TrainingBackbone:
    """This rank's loaded part of the backbone, on which any number of runs can train."""

    model: PromptedStage
    record: BackboneRecord
    kernels: KernelChoice


def build_train_step(plan: RunPlan, world: World) -> tuple[TrainStep, RunRecord]:
    """Loads the backbone, and returns the plan's step and its record."""
    return build_on(load_for_training(plan, world), plan)


def load_for_training(
    plan: RunPlan, world: World, earlier: KernelChoice | None = None
) -> TrainingBackbone:
    """Returns the plan's backbone. `earlier` is what its run chose before it was stopped."""
    backbone, architecture = plan.backbone, plan.backbone.architecture
    kernels = choose_for_training(plan.kernels, architecture, world, earlier)
    runtime = build_runtime(plan.kernels, kernels, architecture, world, trains=True)
    layers = plan.placement.stages[world.pipeline.rank]
    stage, fingerprint = load_stage(backbone.pretrained, architecture, layers, runtime)
    recorder, has_attachments = None, bool(plan.prompts.external_widths)
    if uses_cuda_graphs(plan.kernels, stage, trains=True, has_attachments=has_attachments):
        recorder = GraphRecorder(stage)
    model = PromptedStage(stage, plan.external_encoder, plan.kernels.share_prefix, recorder)
    return TrainingBackbone(model, record_backbone(backbone, fingerprint), kernels)


def build_on(
    loaded: TrainingBackbone, plan: RunPlan, runner: BatchRunner | None = None
) -> tuple[TrainStep, RunRecord]:
    """Returns the plan's step with fresh prompts, and its record. A `runner` keeps its graphs."""
    prompts, stage = plan.prompts, loaded.model.stage
    if plan.restored_backbone is not None:
        check_backbone(plan.restored_backbone, loaded.record, insist=plan.allow_other_backbone)
        stored = [*plan.existing_tasks.values(), *prompts.stored_starts.values()]
        plan.external_encoder.hold_to(speech_fingerprints(stored))
    initializer = PromptInitializer(stage, plan.tokenizer, prompts.seed)
    hyperparameters, scales = plan.hyperparameters.at(initializer.embedding_rms)
    train_step = TrainStep(
        _build_table(prompts, hyperparameters, initializer, stage),
        runner or BatchRunner(loaded.model, prompts.tasks, plan.loop.batch.micro_size),
        None if hyperparameters is None else hyperparameters.optimizer,
        LossScale(plan.loss_scale) if loaded.kernels.precision == "16" else None,
    )
    encoder = None if hyperparameters is None else hyperparameters.encoder
    return train_step, plan.record_with(loaded.record, loaded.kernels, scales, encoder)


def _build_table(
    prompts: PromptPlan,
    hyperparameters: Hyperparameters | None,
    initializer: PromptInitializer,
    stage: Stage,
) -> PromptTable:
    world = stage.runtime.world
    if hyperparameters is None:
        return PromptTable({}, {}, None, prompts.seed, stage.head_split, world)
    initial, buffers = {}, {}
    for name, task in prompts.tasks.items():
        stored = prompts.stored_starts.get(name)
        vectors = {} if stored is None else stored.prompt
        if stored is not None and hyperparameters.encoder is not None:
            vectors = {EMBEDDINGS: stored.arrays[ENCODER_INPUTS]}
        virtual = initializer.virtual_tokens(task, prompts.inits[name], vectors, hyperparameters)
        modules = _initial_modules(task, prompts, initializer, stage.architecture.hidden_size)
        adapter = initializer.adapter(task, prompts.arrays[name], stored.prompt if stored else {})
        initial[name] = virtual | local_parts(modules, stage) | adapter.parameters
        buffers[name] = adapter.buffers
    frozen = [name for name, init in prompts.inits.items() if init.method == "teacher"]
    encoder = hyperparameters.encoder
    table = PromptTable(
        initial, prompts.arrays, encoder, prompts.seed, stage.head_split, world, frozen, buffers
    )
    if prompts.stored_encoder is not None:
        weights = prompts.stored_encoder.weights.joined()
        table.load_whole({f"encoder.{name}": array for name, array in weights.items()})
    return table


def _initial_modules(
    task: TaskSpec, prompts: PromptPlan, initializer: PromptInitializer, hidden_size: int
) -> Prompt:
    stored = prompts.stored_starts.get(task.name)
    source = None if stored is None else (stored.spec, stored.prompt)
    modules = OBJECTIVES[task.objective].initial_modules(task, hidden_size, source)
    if stored is not None and PROJECTOR in stored.arrays:
        modules[PROJECTOR] = stored.arrays[PROJECTOR]
    elif task.name in prompts.external_widths:
        modules[PROJECTOR] = initializer.projector(task.name, prompts.external_widths[task.name])
    return modules
