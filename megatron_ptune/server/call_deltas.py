"""An answer's tool calls as OpenAI's protocol has them: with ids, and in a stream in pieces."""

import uuid

from megatron_ptune.data.replies.calls import CallText
from megatron_ptune.inference.engine.step_output import StepOutput
from megatron_ptune.server import openai_responses as wire


def new_id(prefix: str) -> str:
    """Returns a random id."""
    return f"{prefix}{uuid.uuid4().hex}"


class CallDeltas:
    """Turns one answer's outputs into what is new of its calls."""

    def __init__(self) -> None:
        self._begun = 0
        self.is_cut_off = False
        """Whether it has ended within a streamed call, which its result then has as text."""

    def take(self, output: StepOutput) -> list[wire.ToolCall]:
        calls = list(output.calls)
        if output.result is not None:
            whole = output.result.tool_calls or []
            self.is_cut_off = len(calls) > len(whole)
            calls += map(CallText.of, whole[len(calls) :])
        deltas = []
        for index, (name, arguments) in enumerate(calls):
            if index >= self._begun:
                function = wire.FunctionCall(name=name, arguments=arguments)
                id_ = new_id("call_")
                deltas.append(
                    wire.ToolCall(index=index, id=id_, type="function", function=function)
                )
            elif arguments:
                function = wire.FunctionCall(arguments=arguments)
                deltas.append(wire.ToolCall(index=index, function=function))
        self._begun = max(self._begun, len(calls))
        return deltas
