"""What the objectives that learn from judged answers share: several continuations of one input."""

from typing import TYPE_CHECKING

import numpy as np

from megatron_ptune.config.section import SettingError
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.rows import InputSequence, Row
from megatron_ptune.tasks.objectives.generation import GenerationObjective, as_generation

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from megatron_ptune.tasks.outputs import Outputs

CAUTIOUS_RATE_SHARE = 0.25


class FeedbackObjective(GenerationObjective):
    """Makes some of an input's continuations likelier, and others less so."""

    learns_from_feedback = True
    # Such vectors would start it far from the backbone's own answers, which it has to improve on.
    takes_large_vectors = False

    def complete(self, task: TaskConfig) -> TaskConfig:
        """Return the task with only a conversation's last turn to learn from."""
        if not task.answer_only_loss:
            raise SettingError("answer_only_loss", f"is always true for {task.objective}")
        if task.messages_field is not None:
            if "assistant_turns" in task.model_fields_set and task.assistant_turns != "last":
                raise SettingError("assistant_turns", f"is always last for {task.objective}")
            task = task.with_values({"assistant_turns": "last"})
        return super().complete(task)

    def for_export(self, task: TaskSpec) -> TaskSpec:
        return as_generation(task)

    def rate_share(self, task: TaskSpec) -> float:
        """Nothing in the loss keeps free text fluent or varied, which large steps soon spoil."""
        return 1.0 if task.choices else CAUTIOUS_RATE_SHARE

    def sequences(self, row: Row) -> list[InputSequence]:
        start, sequences = row.decoder_ids[: row.answer_start], list[InputSequence]()
        for continuation in row.continuations:
            text = np.append(start, continuation.ids[:-1])
            outputs = np.arange(len(start) - 1, len(text))
            is_shared = bool(sequences) and row.encoder_ids is not None
            sequences.append(
                InputSequence(row.task, row.encoder_ids, text, outputs, shares_encoder=is_shared)
            )
        return sequences


def continuation_tokens(outputs: "Outputs") -> "NDArray[np.int64]":
    """Return the token that follows each output."""
    ids = [continuation.ids for row in outputs.rows for continuation in row.continuations]
    return np.concatenate(ids, dtype=np.int64)


def continuation_logprobs(outputs: "Outputs") -> "Tensor":
    """Return each continuation's log-probability, row after row."""
    import torch  # planning runs without it

    losses = outputs.token_losses(continuation_tokens(outputs))
    counts = [count for of_a_row in outputs.counts for count in of_a_row]
    return -torch.stack([of_one.sum() for of_one in losses.split(counts)])
