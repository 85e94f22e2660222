"""Joining the ranks and loading a backbone's weights, for inference."""

from collections.abc import Iterable
from contextlib import suppress

from megatron_ptune.config.specs.execution import KernelRequest, Placement
from megatron_ptune.config.specs.external import ExternalEncoder
from megatron_ptune.config.specs.prompt import PROJECTOR, Prompt
from megatron_ptune.formats.storage.matching import (
    check_backbone,
    record_backbone,
    speech_fingerprints,
)
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.inference.loading.model_plan import ModelPlan
from megatron_ptune.inference.predict.predictor import Predictor
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.graphs.recorder import GraphRecorder, uses_cuda_graphs
from megatron_ptune.model.kernel_selection import build_runtime, choose_for_inference
from megatron_ptune.model.loading.weight_loading import load_stage
from megatron_ptune.model.prompts.prompted_stage import PromptedStage
from megatron_ptune.model.stage import Stage
from megatron_ptune.parallel.connection import connect
from megatron_ptune.parallel.watchdog import watchdog
from megatron_ptune.parallel.world import join_world
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def load_predictor(plan: ModelPlan) -> tuple[Predictor, BackboneRecord]:
    """Returns a plan's loaded model, and its backbone's record. All ranks call it together."""
    with watchdog().watching(plan.placement.timeout_seconds):
        prompts = plan.prompts.values()
        model, loaded = load_prompted_stage(
            plan.backbone, plan.placement, plan.kernels, plan.external_encoder, prompts
        )
        if plan.archive is not None:
            check_backbone(plan.archive.backbone, loaded, insist=plan.allow_other_backbone)
            plan.external_encoder.hold_to(speech_fingerprints(plan.archive.tasks.values()))
        size = plan.kernels.kv_cache_tokens
        return Predictor(model, plan.tokenizer, plan.tasks.values(), plan.prompts, size), loaded


def load_prompted_stage(
    backbone: Backbone,
    placement: Placement,
    request: KernelRequest,
    encoder: ExternalEncoder,
    prompts: Iterable[Prompt],
) -> tuple[PromptedStage, BackboneRecord]:
    """Returns this rank's stage, and its backbone's record.

    All ranks call it together, under the watchdog.
    """
    connect(placement)
    with watchdog().timeout_suspended():
        backbone.fetch_weights()
        if any(PROJECTOR in prompt for prompt in prompts):
            with suppress(UserError):  # rows of text do without it
                encoder.fetch_weights()
    world, architecture = join_world(placement), backbone.architecture
    choice = choose_for_inference(request, architecture, world.device)
    runtime = build_runtime(request, choice, architecture, world)
    layers = placement.stages[world.pipeline.rank]
    stage, fingerprint = load_stage(backbone.pretrained, architecture, layers, runtime)
    stage.preload_dense_layers()
    if architecture.generic:
        logger.info(f"{backbone.folder.name} runs transformers' {architecture.generic.class_name}")
    strategy = ", ".join(f"{x}={y}" for x, y in backbone.pretrained.decoding_strategy().items())
    if strategy and architecture.generates:
        logger.warning(
            f"model.inference takes the place of {backbone.folder.name}'s own defaults: {strategy}."
        )
    model = PromptedStage(stage, encoder, request.share_prefix, _recorder(stage, request))
    return model, record_backbone(backbone, fingerprint)


def _recorder(stage: Stage, request: KernelRequest) -> GraphRecorder | None:
    is_wanted = uses_cuda_graphs(request, stage, trains=False)
    if request.cuda_graphs and not stage.architecture.generates:
        logger.warning("At inference, model.cuda_graphs is only for backbones that write.")
    return GraphRecorder(stage) if is_wanted else None
