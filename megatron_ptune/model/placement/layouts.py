"""Checking that a layout fits both the ranks and the backbone, and finding ones that would."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from megatron_ptune.config.model_section import BaseModelConfig
from megatron_ptune.config.section import MAX_PROCESSES
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.generic import GenericSpec
from megatron_ptune.config.specs.layout import Layout, LayoutError, LayoutFix
from megatron_ptune.parallel.environment import launched_ranks
from megatron_ptune.utils.errors import counted

_SPLIT_RANK = "model.pipeline_model_parallel_split_rank"


def plan_layout(
    model: BaseModelConfig,
    architecture: Architecture,
    world_size: int,
    nodes: int | None,
    devices: int | None,
    trained_widths: Sequence[int] = (),
) -> Layout:
    """Returns the layout that the config asks for, or refuses it and names some that fit.

    `nodes` and `devices` are the config's own, which the advice must agree with or replace.
    `trained_widths` are those of what trains, which the advice's TP must divide too.
    """
    tensor, pipeline = model.tensor_model_parallel_size, model.pipeline_model_parallel_size
    replicas = max(1, world_size // (tensor * pipeline))
    data = replicas if model.data_parallel_size == "auto" else model.data_parallel_size
    asked = Layout(tensor, pipeline, data)
    problems = _split_problems(architecture, asked, model.pipeline_model_parallel_split_rank)
    if asked.world_size != world_size:
        problems.insert(0, f"The world size is {world_size}, but {asked} needs {asked.world_size}.")
    if not problems:
        return asked

    splits = _possible_splits(architecture, asked, trained_widths)
    fix = _fix(model, architecture, replace(splits[0], data=data))
    fix = _on_nodes(fix, nodes, devices)
    alternative = None
    if fix.ranks != world_size:
        split = next(x for x in splits if world_size % x.world_size == 0)
        alternative = _fix(model, architecture, replace(split, data=world_size // split.world_size))
        alternative = _on_nodes(alternative, nodes, devices)
    starts_ranks = launched_ranks() is None
    if alternative is not None and starts_ranks and fix.is_too_large_to_start:
        problems.append(f"More than {MAX_PROCESSES:,} ranks need torchrun or srun.")
        fix, alternative = alternative, None
    raise LayoutError(" ".join(problems), fix, alternative, starts_ranks)


def _split_problems(
    architecture: Architecture, layout: Layout, split_rank: int | None
) -> list[str]:
    problems = []
    heads, key_heads = architecture.heads, architecture.key_heads
    mlp_sizes = _mlp_sizes(architecture)
    if not architecture.head_split(layout.tensor).is_possible:
        problem = f"TP={layout.tensor} must divide the backbone's {heads} attention heads."
        if key_heads < heads:
            problem = (
                f"TP={layout.tensor} must divide the backbone's {key_heads} key/value heads, or be "
                f"a multiple of that number up to its {heads} attention heads."
            )
        problems.append(problem)
    for count in _recurrent_heads(architecture):
        if count % layout.tensor:
            problems.append(
                f"TP={layout.tensor} must divide the {count} key heads of the backbone's "
                "recurrent layers."
            )
    if any(size % layout.tensor for size in mlp_sizes):
        problems.append(
            f"TP={layout.tensor} must divide the backbone's {' and '.join(map(str, mlp_sizes))} "
            "feed-forward units."
        )
    if layout.pipeline > architecture.num_layers:
        problems.append(
            f"The backbone's {counted(architecture.num_layers, 'layer')} cannot fill "
            f"PP={layout.pipeline} stages."
        )
    if architecture.generic and not problems:
        problems += _plan_problems(architecture, architecture.generic, layout)
    stages = min(layout.pipeline, architecture.num_layers)
    if split_rank is not None and split_rank not in _possible_split_ranks(architecture, stages):
        problems.append(
            f"{_SPLIT_RANK}={split_rank} does not divide {counted(stages, 'stage')} between "
            f"{architecture.encoder_layers} encoder and {architecture.decoder_layers} decoder "
            "layers."
        )
    return problems


def _plan_problems(
    architecture: Architecture, generic: GenericSpec, layout: Layout
) -> Iterator[str]:
    """Yields why transformers' own layers cannot be divided like that."""
    ranks, attentions = layout.tensor, architecture.attentions.values()
    widths = {n for layer in architecture.layers for x in layer.linears for n in x.split_widths}
    widths |= {spec.heads for spec in attentions}
    widths |= {spec.key_heads for spec in attentions if not spec.split(ranks).is_possible}
    if ranks > 1 and not generic.has_tensor_plan:
        yield f"transformers has no plan for TP of {generic.class_name} that we can follow."
    elif uneven := [width for width in widths if width % ranks]:
        yield f"TP={ranks} must divide the {min(uneven)} heads or features of a layer."
    if layout.pipeline > 1 and not generic.has_pipeline_plan:
        yield f"transformers has no plan for PP of {generic.class_name}."
    elif layout.pipeline > architecture.most_stages:
        yield (
            "The backbone's last layers share keys, and so one stage. The rest cannot fill "
            f"PP={layout.pipeline} stages."
        )


def _possible_splits(
    architecture: Architecture, asked: Layout, trained_widths: Sequence[int]
) -> list[Layout]:
    """Of one replica, with no more TP or PP than was asked for. The largest is first."""
    splits = [
        Layout(tensor, stages)
        for tensor in range(min(asked.tensor, architecture.heads), 0, -1)
        if not any(width % tensor for width in trained_widths)
        for stages in range(min(asked.pipeline, architecture.num_layers), 0, -1)
        if not _split_problems(architecture, Layout(tensor, stages), None)
    ]
    return sorted(splits, key=lambda split: -split.world_size)


def _fix(model: BaseModelConfig, architecture: Architecture, layout: Layout) -> LayoutFix:
    overrides = []
    sizes = {"tensor_model": layout.tensor, "pipeline_model": layout.pipeline, "data": layout.data}
    for kind, size in sizes.items():
        if model.value_of(f"{kind}_parallel_size") not in (size, "auto"):
            overrides.append(f"model.{kind}_parallel_size={size}")
    split_rank = model.pipeline_model_parallel_split_rank
    split_ranks = _possible_split_ranks(architecture, layout.pipeline)
    if split_rank is not None and split_rank not in split_ranks:
        nearest = min(split_ranks, key=lambda rank: abs(rank - split_rank), default="null")
        overrides.append(f"{_SPLIT_RANK}={nearest}")
    return LayoutFix(layout.world_size, tuple(overrides))


def _on_nodes(fix: LayoutFix, nodes: int | None, devices: int | None) -> LayoutFix:
    """The fix on the config's nodes if its ranks divide among them, and otherwise on any."""
    overrides, nodes = list(fix.overrides), nodes or 1
    if fix.ranks % nodes:
        overrides.append("trainer.num_nodes=null")
        nodes = 1
    if launched_ranks() and devices is not None and devices * nodes != fix.ranks:
        overrides.append("trainer.devices=null")  # the launcher decides
    return LayoutFix(fix.ranks, tuple(overrides), nodes, fix.ranks // nodes > MAX_PROCESSES)


def _mlp_sizes(architecture: Architecture) -> list[int]:
    sizes = {layer.mlp.size for layer in architecture.layers}
    if architecture.experts and architecture.experts.shared_size:
        sizes.add(architecture.experts.shared_size)
    return sorted(sizes)


def _recurrent_heads(architecture: Architecture) -> list[int]:
    return sorted({spec.key_heads for spec in architecture.recurrences.values()})


def _possible_split_ranks(architecture: Architecture, stages: int) -> range:
    fewest = max(1, stages - architecture.decoder_layers)
    return range(fewest, min(architecture.encoder_layers, stages - 1) + 1)
