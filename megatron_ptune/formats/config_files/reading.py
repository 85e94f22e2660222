"""From a file or a mapping to a config whose templates have been checked."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from megatron_ptune.config.schema import Config
from megatron_ptune.config.section import SettingError
from megatron_ptune.config.yaml_io import ConfigSource, load_settings, origin_of
from megatron_ptune.formats.config_files.copied_runs import following_its_folder
from megatron_ptune.formats.config_files.nemo_training import adapt_nemo_settings
from megatron_ptune.pretrained.opening import overridden_backbone
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.resolve.templates import (
    complete_templates,
    with_conversation_length,
    with_leading_marker,
)
from megatron_ptune.utils.errors import UserError


def read_config(
    source: ConfigSource, overrides: Sequence[str] = (), origin: str = "config"
) -> Config:
    """Returns a training config with its overrides, and its templates checked and filled in."""
    return completed(read_as_given(source, overrides, origin), origin_of(source, origin))


def read_as_given(source: ConfigSource, overrides: Sequence[str], origin: str = "config") -> Config:
    """Returns the config with its overrides, and the paths of a copied run brought up to date."""
    config = load_settings(
        Config, source, overrides, origin, adapt_nemo_settings, overridden_backbone
    )
    if isinstance(source, Mapping):
        return config
    return following_its_folder(config, Path(source), overrides)


def completed(config: Config, origin: str) -> Config:
    """Returns the config with its templates checked and filled in."""
    model, tasks = config.model, config.model.task_templates
    if model.is_deep:
        tasks = tuple(with_leading_marker(with_conversation_length(x)) for x in tasks)
    elif not model.has_prompt:  # it may be the baseline of a deep config
        tasks = tuple(with_leading_marker(x) if x.total_virtual_tokens else x for x in tasks)
    tasks = complete_templates(tasks, origin)
    for number, task in enumerate(tasks):
        try:
            OBJECTIVES[task.objective].check_config(task)
        except SettingError as error:
            key = f"model.task_templates[{number}].{error.key}"
            raise UserError(f"{origin}: {key}: {error}.") from None
    return config.with_values({"model.task_templates": tasks})
