"""From a job's outputs to a reply of /v1/responses, whole or as server-sent events."""

import json
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.inference.engine.step_output import StepOutput
from megatron_ptune.server.api_errors import ApiError
from megatron_ptune.server.broker import Job
from megatron_ptune.server.call_deltas import CallDeltas, new_id
from megatron_ptune.server.openai_responses import ToolCall
from megatron_ptune.server.responses_request import ResponsesBody

Json = dict[str, Any]

_ECHOED = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p", "text"}
# For each kind of item that has text: the start of its id, and the type of its part.
_TEXT_ITEMS = {"reasoning": ("rs", "reasoning_text"), "message": ("msg", "output_text")}


class ResponseWriter:
    """Builds a response's items from its one answer, and the events that tell of each change."""

    def __init__(self, body: ResponsesBody, job: Job, fingerprint: str) -> None:
        self._job, self._items, self._calls = job, list[Json](), CallDeltas()
        given = body.model_dump(by_alias=True, exclude_none=True)
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "system_fingerprint": fingerprint,
            "status": "in_progress",
            "output": self._items,
            "tools": given.get("tools", []),
            "tool_choice": given.get("tool_choice", "auto"),
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: given.get(name) for name in sorted(_ECHOED)},
        }

    async def whole(self) -> str:
        """Returns the response's JSON."""
        async for _ in self._events():
            pass
        return json.dumps(self._response)

    async def events(self) -> AsyncIterator[str]:
        """Returns the stream once it has an output, so that an earlier error has its status."""
        events = self._events()
        return _numbered(await anext(events), events)

    async def _events(self) -> AsyncIterator[Json]:
        """Each refers to the response as it then is, and so must be written before the next."""
        openings = ["response.created", "response.in_progress"]
        async for _, output in self._job.outputs():
            while openings:
                yield {"type": openings.pop(0), "response": self._response}
            for event in self._changes(output):
                yield event

    def _changes(self, output: StepOutput) -> Iterator[Json]:
        result, calls = output.result, self._calls.take(output)
        reasoning, text = output.reasoning, output.text
        if result is not None and not self._calls.is_cut_off:
            reasoning = (result.reasoning or "")[self._written("reasoning") :]
            text = result.text[self._written("message") :]
        for call in (x for x in calls if x.id is None):  # which goes on from an earlier output
            yield from self._add_call(call)
        if reasoning:
            yield from self._add_text("reasoning", reasoning)
        if text or (result and not (result.tool_calls or result.text)):
            yield from self._add_text("message", text)
        for call in (x for x in calls if x.id is not None):
            yield from self._add_call(call)
        if result is not None:
            yield from self._end(result, output)

    def _written(self, kind: str) -> int:
        return sum(len(x["content"][0]["text"]) for x in self._items if x["type"] == kind)

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        prefix, part_type = _TEXT_ITEMS[kind]
        if not self._items or self._items[-1]["type"] != kind:
            yield from self._close("completed")
            item: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield self._open({"id": new_id(f"{prefix}_"), "type": kind, "content": [], **item})
            part: Json = {"type": part_type, "text": ""}
            if kind == "message":
                part["annotations"] = []
            self._items[-1]["content"].append(part)
            yield self._of_item("content_part.added", content_index=0, part=part)
        self._items[-1]["content"][0]["text"] += text
        yield self._of_item(f"{part_type}.delta", content_index=0, delta=text, logprobs=[])

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        if call.id is not None:
            yield from self._close("completed")
            item = {"type": "function_call", "call_id": call.id, "name": call.function.name}
            yield self._open({"id": new_id("fc_"), **item, "arguments": ""})
        self._items[-1]["arguments"] += call.function.arguments
        yield self._of_item("function_call_arguments.delta", delta=call.function.arguments)

    def _end(self, result: Generation, output: StepOutput) -> Iterator[Json]:
        is_cut = result.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        yield from self._close(status)
        given, written = self._job.requests[0].input.prompt_tokens, len(result.tokens)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": given,
                "input_tokens_details": {"cached_tokens": output.reused_tokens},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
                "total_tokens": given + written,
            },
            "probabilities": result.probabilities,
            "entities": result.entities,
            "truncated": result.truncated,
        }
        yield {"type": f"response.{status}", "response": self._response}

    def _open(self, item: Json) -> Json:
        self._items.append(item | {"status": "in_progress"})
        return self._of_item("output_item.added", item=self._items[-1])

    def _close(self, status: str) -> Iterator[Json]:
        """Ends the latest item, if there is one."""
        if not self._items:
            return
        item = self._items[-1]
        if item["type"] == "function_call":
            fields = {key: item[key] for key in ("name", "arguments")}
            yield self._of_item("function_call_arguments.done", **fields)
        else:
            (part,) = item["content"]
            done = f"{part['type']}.done"
            yield self._of_item(done, content_index=0, text=part["text"], logprobs=[])
            yield self._of_item("content_part.done", content_index=0, part=part)
        item["status"] = status
        yield self._of_item("output_item.done", item=item)

    def _of_item(self, event: str, **fields: Any) -> Json:
        """Returns an event of the latest item."""
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{event}", **place, **fields}


async def _numbered(first: Json, others: AsyncIterator[Json]) -> AsyncIterator[str]:
    numbers = count()

    def written(event: Json) -> str:
        data = json.dumps(event | {"sequence_number": next(numbers)})
        return f"event: {event['type']}\ndata: {data}\n\n"

    yield written(first)
    try:
        async for event in others:
            yield written(event)
    except ApiError as error:
        detail = json.loads(error.as_json())
        yield written(detail["error"] | detail | {"type": "error"})
