"""Prompt tuning, p-tuning and prefix tuning of a frozen T5, GPT or BERT, on megatron-core."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megatron_ptune.utils.errors import PtuneError, RunInterruptedError, UserError
from megatron_ptune.utils.logs import get_logger, log_to_console

if TYPE_CHECKING:
    from megatron_ptune.api import TunedModel, load, prompt_embeds, sweep, train
    from megatron_ptune.config.specs.generation_result import Generation
    from megatron_ptune.training.callbacks import Callback

__all__ = [
    "Callback",
    "Generation",
    "PtuneError",
    "RunInterruptedError",
    "TunedModel",
    "UserError",
    "load",
    "prompt_embeds",
    "sweep",
    "train",
]

_HOMES = {
    "Callback": "training.callbacks",
    "Generation": "config.specs.generation_result",
    "TunedModel": "api",
    "load": "api",
    "prompt_embeds": "api",
    "sweep": "api",
    "train": "api",
}

log_to_console(get_logger(__name__))


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `ptune --help` does not wait for what it does not need.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
