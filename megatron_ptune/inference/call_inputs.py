"""From the inputs of a Python call to requests."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from megatron_ptune.data.python_rows import fields_in
from megatron_ptune.data.records import BadRowError, Problems, Record, attachment_types
from megatron_ptune.inference.request_router import RequestRouter
from megatron_ptune.inference.requests import Request
from megatron_ptune.speech import looks_like_attachment
from megatron_ptune.utils.plain_values import plain_value


def requests_for(
    inputs: Iterable[Any], router: RequestRouter, speech_tasks: Collection[str]
) -> list[Request]:
    """One message names the bad inputs."""
    problems, requests = Problems(), []
    for number, given in enumerate(inputs, 1):
        origin = f"input {number}"
        try:
            fields = _fields_of(given, router, speech_tasks)
            requests.append(router.request_for(Record(origin, fields)))
        except BadRowError as problem:
            problems.add(origin, problem)
    problems.raise_if_any()
    return requests


def _fields_of(
    given: Any, router: RequestRouter, speech_tasks: Collection[str]
) -> Mapping[str, Any]:
    if (fields := fields_in(given)) is not None:
        return fields
    if not isinstance(given, str):
        raise BadRowError(f"is a {type(given).__name__}. Give text, or a row of fields.")
    given = plain_value(given)
    task = router.task_of(Record("", {}))
    names = router.builder(task).encoder.input_fields
    if len(names) != 1:
        raise BadRowError(f"is text, but {task!r} takes a row with: {', '.join(names)}.")
    names_a_file = task in speech_tasks and looks_like_attachment(given)
    return {names[0]: given} | attachment_types(names if names_a_file else ())
