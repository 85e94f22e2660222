"""A backbone whose description has been read, and whose weights have not."""

from dataclasses import dataclass
from functools import cached_property

from megatron_ptune.backbones.families import describe
from megatron_ptune.backbones.partition import check_split, partition_layers
from megatron_ptune.config.schema import Config
from megatron_ptune.parallel.layout import Layout, plan_layout
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.nemo.nemo_file import open_model
from megatron_ptune.specs.architecture import Architecture


@dataclass(frozen=True)
class Backbone:
    folder: ModelFolder
    architecture: Architecture
    layout: Layout
    stages: list[range]
    """The layers of each pipeline stage."""

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """A chat model has several, such as the end of a turn."""
        files = ("generation_config.json", "config.json")
        listed = [self.folder.settings(file).get("eos_token_id") for file in files]
        ids = (id_ for own in listed for id_ in (own if isinstance(own, list) else [own]))
        return frozenset(id_ for id_ in ids if isinstance(id_, int))


def open_backbone(config: Config) -> Backbone:
    """Check the layout against the ranks and then against config.json, all without torch."""
    model = config.model
    layout = plan_layout(model, config.trainer)
    folder = open_model(model.language_model_path, model.language_model_revision)
    architecture = describe(folder)
    split_rank = model.pipeline_model_parallel_split_rank
    check_split(architecture, layout, split_rank)
    return Backbone(
        folder, architecture, layout, partition_layers(architecture, layout.pipeline, split_rank)
    )
