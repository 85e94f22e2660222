"""From a file or a mapping to a config whose templates have been checked."""

from collections.abc import Sequence

from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import ConfigSource, load_settings, origin_of
from megatron_ptune.interop.nemo.training_config import adapt_nemo_settings
from megatron_ptune.planning.task_templates import (
    complete_templates,
    with_conversation_length,
    with_leading_marker,
)
from megatron_ptune.pretrained.opening import overridden_backbone


def read_config(
    source: ConfigSource, overrides: Sequence[str] = (), origin: str = "config"
) -> Config:
    config = load_settings(
        Config, source, overrides, origin, adapt_nemo_settings, overridden_backbone
    )
    model, tasks = config.model, config.model.task_templates
    if model.is_deep:
        tasks = tuple(with_leading_marker(with_conversation_length(x)) for x in tasks)
    elif not model.trains:  # it may be the baseline of a deep config
        tasks = tuple(with_leading_marker(x) if x.total_virtual_tokens else x for x in tasks)
    tasks = complete_templates(tasks, origin_of(source, origin))
    return config.with_values({"model.task_templates": tasks})
