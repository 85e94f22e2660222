"""Opening the backbone, and placing it on the ranks."""

import math
from collections.abc import Callable

from megatron_ptune.config.model_section import BaseModelConfig
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.execution import KernelRequest, Placement
from megatron_ptune.config.specs.weight_format import WeightFormat
from megatron_ptune.config.trainer_section import MachineConfig
from megatron_ptune.model.backbone import Backbone, open_backbone
from megatron_ptune.model.placement.layouts import plan_layout
from megatron_ptune.model.placement.partition import partition_layers
from megatron_ptune.parallel.environment import launched_ranks, local_ranks
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def place_backbone(
    model: BaseModelConfig,
    machine: MachineConfig,
    nodes: int | None = None,
    ranks: int | None = None,
    trained_widths: Callable[[Architecture], list[int]] = lambda _: [],
) -> tuple[Backbone, Placement]:
    """The backbone, and its place on that many `ranks`; by default on those that the job has."""
    world_size = ranks or _world_size(machine.devices, nodes)
    backbone = open_backbone(model.language_model_path, model.language_model_revision)
    widths = trained_widths(backbone.architecture)
    layout = plan_layout(model, backbone.architecture, world_size, nodes, machine.devices, widths)
    split_rank = model.pipeline_model_parallel_split_rank
    placement = Placement(
        layout=layout,
        stages=tuple(partition_layers(backbone.architecture, layout.pipeline, split_rank)),
        accelerator=machine.accelerator,
        timeout_seconds=machine.timeout,
    )
    return backbone, placement


def kernel_request(model: BaseModelConfig, machine: MachineConfig) -> KernelRequest:
    """The kernels and weight format that a config asks for. Conflicting keys are refused."""
    weight_format = WeightFormat.of(model)
    if weight_format.quantization and (keys := model.changed("fp8", "transformer_engine")):
        raise UserError(
            f"model.quantization cannot be used with model.{keys[0]}. Leave that out, or set "
            "model.quantization=none."
        )
    if model.integer_products and model.quantization != "int8":
        raise UserError("model.integer_products needs model.quantization=int8. Set that too.")
    return KernelRequest(
        weight_format=weight_format,
        keeps_published=not model.changed("quantization", "fp8", "transformer_engine"),
        precision=machine.precision,
        matmul=model.matmul,
        flash_attention=model.use_flash_attention,
        fused_kernels=model.fused_kernels,
        transformer_engine=model.transformer_engine,
        sequence_parallel=model.sequence_parallel,
        share_prefix=model.share_prefix,
        cuda_graphs=model.cuda_graphs,
        kv_cache_tokens=model.kv_cache_tokens,
    )


def check_implemented(request: KernelRequest, architecture: Architecture) -> None:
    """Raises UserError for a setting that this backbone's layers lack."""
    engine = {"transformer_engine": request.transformer_engine}
    if architecture.experts:
        weights = request.weight_format
        _refuse(
            {"fp8": weights.fp8, "integer_products": weights.integer_products} | engine, "experts"
        )
    if architecture.generic:
        is_selective = request.recompute.granularity == "selective"
        settings = {"activations_checkpoint_granularity=selective": is_selective} | engine
        _refuse(settings | {"sequence_parallel": request.sequence_parallel}, "transformers' layers")


def _refuse(settings: dict[str, bool], part: str) -> None:
    if key := next((key for key, is_set in settings.items() if is_set), None):
        raise UserError(f"model.{key} is not implemented for {part}. Leave the setting out.")


def _world_size(devices: int | None, nodes: int | None) -> int:
    started_on = math.ceil((launched_ranks() or 1) / local_ranks())
    if nodes not in (None, started_on):
        raise UserError(
            f"trainer.num_nodes is {nodes}, but the job was started on {started_on}. Start it on "
            "that many with srun or torchrun, or leave the setting out."
        )
    if launched_ranks() and devices not in (None, local_ranks()):
        logger.warning(
            f"trainer.devices={devices} has no effect: {local_ranks()} were started here."
        )
    return launched_ranks() or devices or 1
