"""What the teacher makes of a row: an answer's tokens, and its final state before each.

The states and the head give its whole distribution, in less room than most of the logits would.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.generation_result import Generation, with_calls
from megatron_ptune.data.rows import RawStates, Row, TokenIds
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.step_output import ScoredToken
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.prefixes import common_length

if TYPE_CHECKING:
    from megatron_ptune.inference.predict.predictor import Predictor


@dataclass(frozen=True)
class Trace:
    """The tokens of a teacher's answer, and its final state before each."""

    tokens: TokenIds
    states: RawStates
    text: str
    is_cut: bool
    """Whether it ended at the length limit, and so has no end token."""
    input_tokens: int

    def teach(self, row: Row, max_length: int) -> Row:
        """The row with these targets. One that has no answer gets them as its answer."""
        if not row.has_answer:
            tokens = self.tokens[: max(1, max_length - len(row.decoder_ids))]
            text = np.append(row.decoder_ids, tokens)
            spans = ((len(row.decoder_ids), len(text)),)
            states = self.states[: len(tokens)]
            return replace(row, decoder_ids=text, target_spans=spans, teacher_states=states)
        # The teacher's text may have pushed a conversation's oldest turns out.
        targets = row.target_positions + 1
        count = common_length([row.decoder_ids[targets][::-1], self.tokens[::-1]])
        if not count:
            raise UserError(
                f"{row.origin}: the teacher's text changes the answer's tokens. Put some of the "
                "template's own text between the marker and the answer."
            )
        first = int(targets[-count])
        kept = tuple((max(first, start), stop) for start, stop in row.target_spans if stop > first)
        return replace(row, target_spans=kept, teacher_states=self.states[-count:])


@dataclass(frozen=True)
class TraceRequest:
    """A request to the teacher, to write an answer or to read one."""

    request: Request
    targets: Sequence[int] | None = None
    """Which of the scored tokens are wanted, if the answer is given."""


def run_traces(
    predictor: "Predictor", requests: Sequence[TraceRequest], limits: EngineLimits
) -> list[Trace]:
    """Return the requests' traces, computed over all replicas. Every rank asks together."""
    engine, replicas = predictor.new_engine(limits), predictor.world.data
    own = requests[replicas.rank :: replicas.size]
    tokens: dict[Hashable, list[ScoredToken]] = defaultdict(list)
    results = {}
    try:
        for number, wanted in enumerate(own):
            engine.add_request(number, wanted.request)
        while engine.num_unfinished:
            for output in engine.step():
                if output.error is not None:
                    raise output.error
                tokens[output.request_id] += [*output.prompt_tokens, *output.tokens]
                if output.result is not None:
                    results[output.request_id] = output.result
    finally:
        for number in range(len(own)):
            engine.abort(number)
    here = [_trace(wanted, tokens[n], results[n]) for n, wanted in enumerate(own)]
    by_replica = replicas.all_gather_object(here)
    return [by_replica[n % replicas.size][n // replicas.size] for n in range(len(requests))]


def _trace(wanted: TraceRequest, tokens: list[ScoredToken], result: Generation) -> Trace:
    if wanted.targets is not None:
        tokens = [tokens[number] for number in wanted.targets]
    return Trace(
        tokens=np.array([token.id for token in tokens], np.int32),
        states=np.array([token.state for token in tokens]),
        text=with_calls(result.text, result.tool_calls or ()),
        is_cut=wanted.targets is None and result.finish_reason == "length",
        input_tokens=wanted.request.input.prompt_tokens,
    )
