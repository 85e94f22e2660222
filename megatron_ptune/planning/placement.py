"""Opening the backbone, and checking that the layout fits both it and the ranks."""

import math

from megatron_ptune.backbones.backbone import Backbone, open_backbone
from megatron_ptune.config.model_section import BaseModelConfig
from megatron_ptune.config.trainer_section import MachineConfig
from megatron_ptune.parallel.environment import launched_ranks, local_ranks
from megatron_ptune.planning.partition import partition_layers
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.execution import KernelRequest, Placement
from megatron_ptune.specs.layout import Layout, LayoutError, LayoutFix
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_TENSOR = "model.tensor_model_parallel_size"
_PIPELINE = "model.pipeline_model_parallel_size"
_DATA = "model.data_parallel_size"
_SPLIT_RANK = "model.pipeline_model_parallel_split_rank"


def place_backbone(
    model: BaseModelConfig, machine: MachineConfig, nodes: int | None = None
) -> tuple[Backbone, Placement]:
    layout = plan_layout(model, machine.devices, nodes)
    backbone = open_backbone(model.language_model_path, model.language_model_revision)
    split_rank = model.pipeline_model_parallel_split_rank
    check_split(backbone.architecture, layout, split_rank)
    placement = Placement(
        layout=layout,
        stages=tuple(partition_layers(backbone.architecture, layout.pipeline, split_rank)),
        accelerator=machine.accelerator,
        timeout_seconds=machine.timeout,
    )
    return backbone, placement


def kernel_request(model: BaseModelConfig, machine: MachineConfig) -> KernelRequest:
    return KernelRequest(
        precision=machine.precision,
        matmul=model.matmul,
        flash_attention=model.use_flash_attention,
        transformer_engine=model.transformer_engine,
        fp8=model.fp8,
        sequence_parallel=model.sequence_parallel,
        share_prefix=model.share_prefix,
    )


def plan_layout(model: BaseModelConfig, devices: int | None, nodes: int | None) -> Layout:
    """The layout that the config asks for, if it uses exactly the ranks that there are."""
    world_size = launched_ranks() or devices or 1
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
    tensor, pipeline = model.tensor_model_parallel_size, model.pipeline_model_parallel_size
    replicas, spare = divmod(world_size, tensor * pipeline)
    data = max(replicas, 1) if model.data_parallel_size == "auto" else model.data_parallel_size
    layout = Layout(tensor, pipeline, data)
    if layout.world_size != world_size:
        raise LayoutError(
            f"The world size is {world_size}, but {layout} needs {layout.world_size}.",
            LayoutFix(layout.world_size),
            None if spare else LayoutFix(world_size, (f"{_DATA}={replicas}",)),
        )
    return layout


def check_split(architecture: Architecture, layout: Layout, split_rank: int | None) -> None:
    """Raise an error that gives the numbers, and a layout that would work."""
    mlp_sizes = sorted({layer.mlp.size for layer in architecture.layers})
    widths = (architecture.heads, architecture.key_heads, *mlp_sizes)
    tensor = max(n for n in range(1, layout.tensor + 1) if not any(w % n for w in widths))
    stages = min(layout.pipeline, architecture.num_layers)
    split_ranks = _possible_split_ranks(architecture, stages)
    problems, overrides = [], []
    if tensor != layout.tensor:
        overrides.append(f"{_TENSOR}={tensor}")
        problems.append(
            f"The backbone's {architecture.heads} attention heads, {architecture.key_heads} "
            f"key/value heads and {' or '.join(map(str, mlp_sizes))} feed-forward units do not "
            f"all divide by TP={layout.tensor}."
        )
    if stages != layout.pipeline:
        overrides.append(f"{_PIPELINE}={stages}")
        problems.append(
            f"The backbone's {counted(architecture.num_layers, 'layer')} cannot fill "
            f"PP={layout.pipeline} stages."
        )
    if split_rank is not None and split_rank not in split_ranks:
        nearest = min(split_ranks, key=lambda rank: abs(rank - split_rank), default="null")
        overrides.append(f"{_SPLIT_RANK}={nearest}")
        problems.append(
            f"{_SPLIT_RANK}={split_rank} does not divide {counted(stages, 'stage')} between "
            f"{architecture.encoder_layers} encoder and {architecture.decoder_layers} decoder "
            "layers."
        )
    if problems:
        fix = LayoutFix(tensor * stages * layout.data, tuple(overrides))
        raise LayoutError(" ".join(problems), fix)


def _possible_split_ranks(architecture: Architecture, stages: int) -> range:
    fewest = max(1, stages - architecture.decoder_layers)
    return range(fewest, min(architecture.encoder_layers, stages - 1) + 1)
