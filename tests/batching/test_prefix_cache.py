import numpy as np
import pytest
import torch

from megatron_ptune.api import TunedModel
from megatron_ptune.batching.kv_cache import KVCache
from megatron_ptune.data.rows import EXTERNAL
from megatron_ptune.inference.prefix_cache import PrefixCache
from megatron_ptune.planning.model_plan import open_tuned
from megatron_ptune.prompts.parts import local_parts
from megatron_ptune.specs.prompt import layer_name


def ids(*values):
    return np.array(values, np.int32)


@pytest.fixture(scope="module")
def plan(tuned):
    return open_tuned(tuned("deep-flan-t5"), [])


@pytest.fixture(scope="module")
def stage(plan):
    return TunedModel(plan).predictor.model.stage


@pytest.fixture
def cache():
    return KVCache()


@pytest.fixture
def prefixes(cache, stage):
    return PrefixCache(cache, stage)


@pytest.mark.parametrize(
    ("later", "shared"),
    [
        (ids(~0, ~1, 5, 9, 7, 8), 3),
        (ids(~0, ~1, 5, 6, 7, 8, 9), 5),
        (ids(~0, ~1, 5, 6, 7), 4),
        (ids(~0, ~1, 5), 2),
        (ids(4, ~0, ~1), 0),
        (ids(~0), 0),
    ],
    ids=["differs", "longer", "equal", "shorter", "unlike", "one-token"],
)
def test_an_input_gets_the_keys_that_it_shares_but_never_its_last(cache, prefixes, later, shared):
    slots = cache.allocate(5)
    prefixes.insert("kind", ids(~0, ~1, 5, 6, 7), slots, slots)
    assert prefixes.match("kind", later).tolist() == slots[:shared].tolist()


def test_sharing_ends_at_an_attachment(cache, prefixes):
    text, slots = ids(~0, 5, EXTERNAL, EXTERNAL, 6, 7), cache.allocate(6)
    prefixes.insert("kind", text, slots, slots)
    assert prefixes.match("kind", text).tolist() == slots[:2].tolist()
    prefixes.evict_prefix("kind")
    assert cache.slots_in_use == 0


def test_each_task_has_a_prefix_and_so_have_plain_prompts(cache, prefixes):
    slots = {task: cache.allocate(2) for task in ("kind", None)}
    for task, held in slots.items():
        assert task not in prefixes
        prefixes.insert(task, ids(5, 6), held, held)
    for task, held in slots.items():
        assert prefixes.match(task, ids(5, 6, 7)).tolist() == held.tolist()
    for _ in range(2):
        prefixes.evict_task("kind")
        assert ("kind" in prefixes, None in prefixes, cache.slots_in_use) == (False, True, 2)


def test_a_deep_prompt_is_written_once_to_the_decoders_layers(cache, prefixes, plan, stage):
    parts = local_parts(plan.prompts["kind"], stage)
    for _ in range(2):
        prefixes.hold_deep_prompt(plan.tasks["kind"], parts)
    assert cache.slots_in_use == 4
    slots, architecture = prefixes.deep_prompts["kind"], stage.architecture
    for layer in range(architecture.encoder_layers, architecture.num_layers):
        assert torch.equal(cache.read(layer)[slots], parts[layer_name(layer)])
    with pytest.raises(KeyError):
        cache.read(architecture.encoder_layers - 1)


def test_a_deep_prompt_outlives_the_prefix_and_goes_with_the_task(cache, prefixes, plan, stage):
    prefixes.hold_deep_prompt(plan.tasks["kind"], local_parts(plan.prompts["kind"], stage))
    slots = cache.allocate(2)
    keys = np.append(prefixes.deep_prompts["kind"], slots)
    prefixes.insert("kind", ids(~0, ~1, ~2, ~3, 5, 6), keys, slots)
    assert prefixes.match("kind", ids(~0, ~1, ~2, ~3, 5, 9)).tolist() == keys[:5].tolist()
    prefixes.evict_prefix("kind")
    assert ("kind" in prefixes, cache.slots_in_use) == (False, 4)
    prefixes.evict_task("kind")
    assert (prefixes.deep_prompts, cache.slots_in_use) == ({}, 0)
