"""Writing a row's answer: the cross-entropy of its target tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.data.examples import Examples
from megatron_ptune.data.records import BadRowError, Problems
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.rows import InputSequence, Row
from megatron_ptune.objectives.objective import OBJECTIVES, FirstPass, Objective, RowScore

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.objectives.outputs import Outputs


class GenerationObjective(Objective):
    generates = True
    metrics = ("accuracy", "macro_f1", "token_f1", "bleu", "rouge")
    row_encoder = RowEncoder

    def check_scorable(self, encoder: RowEncoder, examples: Examples) -> None:
        """A row that fits with its answer may not with a longer choice."""
        if not encoder.task.choices:
            return
        problems = Problems()
        for example in examples:
            try:
                encoder.encode_input(example.record)
            except BadRowError as problem:
                problems.add(example.row.origin, problem)
        problems.raise_if_any()

    def sequences(self, row: Row) -> list[InputSequence]:
        text, outputs = row.text[:-1], row.target_positions
        return [InputSequence(row.task, row.source, text, outputs, row.attachments)]

    def loss(self, outputs: "Outputs", first_pass: FirstPass) -> "Tensor":
        return outputs.token_losses(_target_tokens(outputs.rows)).sum()

    def score(self, outputs: "Outputs") -> list[RowScore]:
        losses, best = outputs.score_tokens(_target_tokens(outputs.rows))
        ends = np.cumsum([row.num_targets for row in outputs.rows])[:-1]
        return list(map(_score_row, outputs.rows, np.split(losses, ends), np.split(best, ends)))


def _target_tokens(rows: Sequence[Row]) -> NDArray[np.int64]:
    return np.concatenate([row.text[row.target_positions + 1] for row in rows], dtype=np.int64)


def _score_row(row: Row, losses: NDArray[Any], best: NDArray[Any]) -> RowScore:
    answer = row.text[row.answer_start :]
    likeliest = best[row.target_positions + 1 >= row.answer_start]
    is_known = row.has_answer and len(likeliest) == len(answer)
    # Greedy decoding reproduces an answer just when each of its tokens is the likeliest in place.
    exact = bool((likeliest == answer).all()) if is_known else None
    return RowScore(float(losses.sum(dtype=np.float64)), len(losses), exact)


OBJECTIVES.register("generation", GenerationObjective())
