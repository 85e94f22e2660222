"""A backbone whose description has been read, and whose weights have not."""

from dataclasses import dataclass
from functools import cached_property

from megatron_ptune.backbones.families import describe
from megatron_ptune.config.schema import Config
from megatron_ptune.parallel.layout import plan_layout
from megatron_ptune.planning.partition import check_split, partition_layers
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.opening import open_pretrained
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.specs.layout import Layout


@dataclass(frozen=True)
class Backbone:
    pretrained: Pretrained
    architecture: Architecture
    layout: Layout
    stages: list[range]
    """The layers of each pipeline stage."""

    @property
    def folder(self) -> ModelFolder:
        return self.pretrained.folder

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return self.pretrained.end_tokens()


def open_backbone(config: Config) -> Backbone:
    """Check the layout against the ranks and then against config.json, all without torch."""
    model = config.model
    layout = plan_layout(model, config.trainer)
    pretrained = open_pretrained(model.language_model_path, model.language_model_revision)
    architecture = describe(pretrained)
    split_rank = model.pipeline_model_parallel_split_rank
    check_split(architecture, layout, split_rank)
    return Backbone(
        pretrained,
        architecture,
        layout,
        partition_layers(architecture, layout.pipeline, split_rank),
    )
