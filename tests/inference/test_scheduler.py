from dataclasses import dataclass

from megatron_ptune.inference.scheduler import Scheduler
from megatron_ptune.specs.engine_limits import EngineLimits


@dataclass
class Sequence:
    request_id: str
    tokens_to_compute: int


def scheduler_of(lengths, **limits):
    scheduler = Scheduler(EngineLimits(**limits))
    for request_id, length in lengths.items():
        scheduler.add(Sequence(request_id, length))
    return scheduler


def step(scheduler):
    """The ids that take part. Each then has one token to compute, as after its prefill."""
    batch = scheduler.schedule()
    for sequence in batch:
        sequence.tokens_to_compute = 1
    return "".join(sequence.request_id for sequence in batch)


def test_waiting_sequences_take_free_places_in_their_order():
    scheduler = scheduler_of({"a": 5, "b": 9, "c": 7, "d": 1}, max_sequences=2)
    assert [step(scheduler), step(scheduler)] == ["ab", "ab"]
    scheduler.remove("a")
    assert step(scheduler) == "bc"


def test_no_sequence_joins_a_step_that_has_reached_the_token_limit():
    scheduler = scheduler_of({"a": 6, "b": 4, "c": 7, "d": 9, "e": 1}, max_step_tokens=10)
    assert [step(scheduler) for _ in range(3)] == ["ab", "abcd", "abcde"]


def test_decoding_sequences_count_against_the_token_limit():
    scheduler = scheduler_of({"a": 1, "b": 1, "c": 1}, max_step_tokens=2)
    assert [step(scheduler), step(scheduler)] == ["ab", "ab"]
    scheduler.remove("b")
    assert step(scheduler) == "ac"


def test_an_input_longer_than_the_token_limit_still_runs():
    scheduler = scheduler_of({"a": 50, "b": 50}, max_step_tokens=10)
    assert [step(scheduler), step(scheduler)] == ["a", "ab"]


def test_it_holds_waiting_and_running_sequences_until_they_are_removed():
    scheduler = scheduler_of({"running": 1, "waiting": 1}, max_sequences=1)
    step(scheduler)
    for count, request_id in ((2, "waiting"), (1, "running")):
        assert (len(scheduler), request_id in scheduler) == (count, True)
        assert scheduler.remove(request_id).request_id == request_id
        assert request_id not in scheduler
    assert scheduler.schedule() == []
