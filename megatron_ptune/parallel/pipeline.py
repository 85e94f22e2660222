"""Running microbatches through the stages on megatron-core's 1F1B schedule."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from megatron_ptune.parallel.megatron_core import ModelType, megatron_config, schedules
from megatron_ptune.parallel.watchdog import watchdog
from megatron_ptune.parallel.world import World

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def run_pipeline(
    world: World,
    microbatches: Sequence[Batch],
    forward: Callable[[Batch, Tensor | None], Tensor],
    finish: Callable[[Batch, Tensor], tuple[Tensor, Result]],
    *,
    backward: bool,
) -> list[Result]:
    """The result of each microbatch on the last stage; an empty list on the others.

    `forward` takes the states that the stage before sent, as [tokens, hidden], and gives this
    stage's. On the last stage, `finish` turns those into a loss to backpropagate and a result.
    """

    def step(batches: Iterator[Batch], inbox: _Inbox) -> tuple[Tensor, Callable[..., Any]]:
        batch = next(batches)
        watchdog().count_microbatch()
        states = forward(batch, inbox.received)

        def loss_function(states: Tensor) -> tuple[Tensor, int, Result]:
            loss, result = finish(batch, states)
            return loss, 0, result  # the schedule's own token count is not used

        # Stages exchange three dimensions. Within one we keep to two, which multiplies faster.
        return states if world.is_last_stage else states.unsqueeze(1), loss_function

    world.activate()
    with torch.set_grad_enabled(backward):
        return schedules.get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=iter(microbatches),
            model=_Inbox(),
            num_microbatches=len(microbatches),
            seq_length=1,  # the stages tell each other every tensor's real shape
            micro_batch_size=1,
            forward_only=not backward,
        )


class _Inbox:
    """All that the schedule needs of a model: its settings, and a place to leave the input."""

    config = megatron_config()
    model_type = ModelType.encoder_or_decoder
    received: Tensor | None = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        self.received = None if tensors[0] is None else tensors[0].squeeze(1)
