"""What a request is answered with."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

FinishReason = Literal["eos", "stop", "tool_calls", "length", "choice", "embedding", "too_long"]


@dataclass(frozen=True)
class Generation:
    """The answer to one input."""

    text: str
    tokens: list[int]
    """The generated ids, the end token included."""
    finish_reason: FinishReason
    logprobs: list[float] | None = None
    """With `compute_logprob`, each token's log-probability before penalties and temperature."""
    probabilities: dict[str, float] | None = None
    """For a task with choices, the probability of each. Those of one answer add up to one."""
    truncated: bool = False
    """Whether the input was cut to fit."""
    embedding: list[float] | None = None
    """For a retrieval task, the query's or the document's. By default its length is one."""
    entities: list[dict[str, Any]] | None = None
    """For a tagger: each one's `type`, `text`, place and `probability`."""
    reasoning: str | None = None
    """In a conversation, what the model wrote before its answer."""
    tool_calls: list[dict[str, Any]] | None = None
    """In a conversation, as a turn has them: each has a `function` with `name` and `arguments`."""
    has_invalid_call: bool = False
    """Whether the text has something that opens as a tool call does, but is none."""

    def one_line(self) -> str:
        """The text, or the embedding's numbers, for a file that has a line for each input."""
        if self.embedding:
            return " ".join(f"{value:.7g}" for value in self.embedding)
        return " ".join(with_calls(self.text, self.tool_calls or ()).splitlines())


def with_calls(text: str, calls: Iterable[dict[str, Any]]) -> str:
    """Returns a text and then each call, as a line of JSON that is the same for equal calls.

    Its keys are those of no template, so a call that a model writes as mere text differs from it.
    """
    lines = [text] if text else []
    for call in calls:
        name, arguments = (call["function"][key] for key in ("name", "arguments"))
        spelt = json.dumps(arguments, ensure_ascii=False, sort_keys=True)
        lines.append(
            f'{{"tool_call": {json.dumps(name, ensure_ascii=False)}, "arguments": {spelt}}}'
        )
    return "\n".join(lines)
