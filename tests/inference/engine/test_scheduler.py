from dataclasses import dataclass

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.inference.engine.scheduler import Scheduler


@dataclass(eq=False)
class Sequence:
    request_id: str
    length: int
    branches: int = 1


class Memory:
    """Every token takes one of `size` places."""

    def __init__(self, size):
        self.size, self.computed, self.last = size, {}, {}

    def reserve(self, sequence, budget):
        done = self.computed.get(sequence, 0)
        self.last[sequence] = tokens = max(1, min(budget, sequence.length - done))
        if sum(self.computed.values()) + tokens > self.size:
            return 0
        self.computed[sequence] = done + tokens
        return tokens

    def free(self, sequence):
        del self.computed[sequence]


class Steps:
    def __init__(self, lengths, size=1000, **limits):
        self.memory = Memory(size)
        self.scheduler = Scheduler(EngineLimits(**limits), self.memory)
        for request_id, length in lengths.items():
            self.scheduler.add(Sequence(request_id, length))

    def take(self, count):
        """Each step as its sequences' ids and tokens."""
        return [
            " ".join(f"{x.request_id}{self.memory.last[x]}" for x in self.scheduler.schedule())
            for _ in range(count)
        ]

    def finish(self, request_id):
        self.memory.free(self.scheduler.remove(request_id))


def test_waiting_sequences_take_free_places_in_their_order():
    steps = Steps({"a": 5, "b": 9, "c": 7, "d": 1}, max_sequences=2)
    assert steps.take(2) == ["a5 b9", "a1 b1"]
    steps.finish("a")
    assert steps.take(1) == ["b1 c7"]


def test_a_prefill_gets_the_tokens_that_decoding_leaves():
    steps = Steps({"a": 6, "b": 20, "c": 3}, max_step_tokens=10)
    assert steps.take(4) == ["a6 b4", "a1 b9", "a1 b7 c2", "a1 b1 c1"]


def test_decoding_sequences_count_against_the_token_limit():
    steps = Steps({"a": 1, "b": 1, "c": 1}, max_step_tokens=2)
    assert steps.take(2) == ["a1 b1", "a1 b1"]
    steps.finish("b")
    assert steps.take(1) == ["a1 c1"]


def test_the_newest_is_pre_empted_and_then_comes_before_those_that_never_ran():
    steps = Steps({"a": 4, "b": 4, "c": 3}, size=10)
    assert steps.take(3) == ["a4 b4", "a1 b1", "a1"]
    assert (list(steps.scheduler.waiting), steps.scheduler.preemptions) == (["b", "c"], 1)
    steps.finish("a")
    assert steps.take(1) == ["b4 c3"]


def test_it_holds_waiting_and_running_sequences_until_they_are_removed():
    steps = Steps({"running": 1, "waiting": 1}, max_sequences=1)
    steps.take(1)
    scheduler = steps.scheduler
    for count, request_id in ((2, "waiting"), (1, "running")):
        assert (len(scheduler), request_id in scheduler) == (count, True)
        assert scheduler.remove(request_id).request_id == request_id
        assert request_id not in scheduler
    assert scheduler.schedule() == []


def test_each_beam_takes_a_place_but_a_search_that_is_alone_always_runs():
    steps = Steps({}, max_sequences=4)
    for request_id, branches in {"a": 6, "b": 3, "c": 1, "d": 1}.items():
        steps.scheduler.add(Sequence(request_id, 1, branches))
    assert [x.request_id for x in steps.scheduler.schedule()] == ["a"]
    steps.scheduler.remove("a")
    assert [x.request_id for x in steps.scheduler.schedule()] == ["b", "c"]
