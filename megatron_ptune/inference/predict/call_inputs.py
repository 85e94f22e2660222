"""From the inputs of a Python call to requests, and to their answers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.data.conversations import is_turn_list
from megatron_ptune.data.python_rows import fields_in, is_one_input
from megatron_ptune.data.records import (
    BadRowError,
    Problems,
    Record,
    TooLongError,
    attachment_types,
)
from megatron_ptune.data.speech import looks_like_attachment, loose_file_finder
from megatron_ptune.inference.engine.requests import Request, RequestDigest
from megatron_ptune.inference.predict.router import RequestRouter
from megatron_ptune.utils.call_arguments import wrong_type
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.plain_values import plain_copy
from megatron_ptune.utils.progress_bar import RowProgress

if TYPE_CHECKING:
    from megatron_ptune.inference.predict.predictor import Predictor

logger = get_logger(__name__)

_FEW_INPUTS = 8


def is_single(inputs: Any, router: RequestRouter) -> bool:
    """Returns whether `inputs` is one input. A list of turns is one conversation."""
    if router.takes_conversations and is_turn_list(inputs):
        return True
    return is_one_input(inputs, lambda: router.input_fields)


def requests_for(
    inputs: Iterable[Any],
    router: RequestRouter,
    speech_tasks: Collection[str],
    audio_shards: Sequence[str],
    *,
    may_be_too_long: bool = False,
) -> list[Request | Generation]:
    """Returns a request for each input, or raises one UserError that names the bad ones.

    With `may_be_too_long`, an input that is too long gets an empty answer instead.
    """
    problems, too_long, requests = Problems(), Problems(), list[Request | Generation]()
    records, find = [], loose_file_finder(audio_shards)
    for number, given in enumerate(inputs, 1):
        origin = f"input {number}"
        try:
            record = Record(origin, _fields_of(given, router, speech_tasks), find_attachment=find)
            requests.append(router.request_for(record))
            records.append(record)
        except TooLongError as problem:
            (too_long if may_be_too_long else problems).add(origin, problem)
            requests.append(Generation("", [], "too_long"))
        except BadRowError as problem:
            problems.add(origin, problem)
    problems.raise_if_any()
    # A few inputs may lack an optional field by chance, unless another stands in its place.
    if len(records) > _FEW_INPUTS or any(map(router.may_have_renamed_field, records)):
        router.check_main_fields("inputs", records)
    if cut := sum(x.input.truncated for x in requests if isinstance(x, Request)):
        logger.warning(f"Cut to fit model.data.max_seq_length: {counted(cut, 'input')}.")
    if too_long.count:
        logger.warning(f"Too long, with an empty answer:\n{too_long}")
    return requests


def repeated(requests: list[Request | Generation], n: Any) -> list[Request | Generation]:
    """Returns each request `n` times."""
    if type(count := plain_copy(n)) is not int or count < 1:
        raise wrong_type("n", n, "a whole number from 1")
    if count == 1:
        return requests
    if any(x.params.is_greedy or x.input.choices for x in requests if isinstance(x, Request)):
        raise UserError("n would repeat one answer. Give a temperature, to a task without choices.")
    return [
        y for x in requests for y in (x.samples(count) if isinstance(x, Request) else [x] * count)
    ]


def answer_inputs(
    predictor: "Predictor", requests: Sequence[Request | Generation], limits: EngineLimits
) -> list[Generation]:
    """Returns the answers to the requests, in order. All ranks call it together."""
    digest = RequestDigest(x for x in requests if isinstance(x, Request))
    predictor.world.everyone.require_same({"the inputs": f"{digest}, of {len(requests):,}"})
    answers = predictor.answer(requests, lambda x: x, limits)
    if len(requests) <= limits.max_sequences:
        return [result for _, result in answers]
    results = []
    with RowProgress(len(requests)) as progress:
        for _, result in answers:
            results.append(result)
            progress.advance(1)
    return results


def _fields_of(
    given: Any, router: RequestRouter, speech_tasks: Collection[str]
) -> Mapping[str, Any]:
    if (fields := fields_in(given)) is not None:
        return fields
    given = plain_copy(given)
    if not (isinstance(given, str) or is_turn_list(given)):
        raise BadRowError(f"is a {type(given).__name__}. Give text, or a row of fields.")
    task = router.task_of(Record("", {}))
    if name := router.builder(task).encoder.task.template.messages_field:
        return {name: given}
    if not isinstance(given, str):
        raise BadRowError(f"is a conversation, but {task!r} has no messages_field. Give a row.")
    names = router.builder(task).encoder.input_fields
    if len(names) != 1:
        raise BadRowError(f"is text, but {task!r} takes a row with: {', '.join(names)}.")
    names_a_file = task in speech_tasks and looks_like_attachment(given)
    return {names[0]: given} | attachment_types(names if names_a_file else ())
