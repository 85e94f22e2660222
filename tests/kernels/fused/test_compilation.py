"""Every kernel that a step launches, compiled for real GPUs with no driver."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from megatron_ptune.config.specs.architecture import DeltaNetSpec
from megatron_ptune.kernels.agreement import outcome
from megatron_ptune.kernels.attention.gpu_kernel import AttentionPattern
from megatron_ptune.kernels.attention.plan import AttentionPlan, DecodePlan, Segment
from megatron_ptune.kernels.norm import NormWeights
from megatron_ptune.kernels.recurrence.mixing import MixerWeights
from tests.support.devices import GPUS, INTERPRETS
from tests.support.dry_runs import launches_replaced, step_on_meta_device
from tests.support.runs import DEEP, KIND_TASK, READING_TASKS, make_config
from tests.support.suites import nightly

triton = pytest.importorskip("triton")
fused = pytest.importorskip("megatron_ptune.kernels.fused")
pytestmark = pytest.mark.skipif(
    INTERPRETS or GPUS > 0, reason="needs the compiler, with no GPU in its way"
)

H100, L40 = 90, 89
SHARED_MEMORY = {H100: 227 * 1024, L40: 99 * 1024}


def compiled_for(capability, work):
    """The binaries of the kernels that `work` launches."""
    binaries = {}

    def compile_alone(kernel, grid, arguments, options):
        binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
        binaries[binary.hash] = binary

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton caches by device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )
    with patch.object(triton.runtime.driver, "_active", driver), launches_replaced(compile_alone):
        work()
    for binary in binaries.values():
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY[capability], binary.name
    return binaries


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"trainer.precision": "bf16"} | DEEP),
        ("flan-t5", {"trainer.precision": 16}),
        *nightly(
            ("mistral", {"trainer.precision": "bf16"}),
            ("gemma2", {"trainer.precision": "bf16"}),
            ("gpt2", {"trainer.precision": 32}),
            ("bert", {"trainer.precision": "bf16"}),
        ),
    ],
)
def test_a_step_compiles_for_an_h100_once_for_all_sizes(tiny, tmp_path, name, changes):
    tasks = READING_TASKS[:2] if name == "bert" else [KIND_TASK]
    config = make_config(tmp_path, tiny(name), changes, tasks)
    rows, train_step = step_on_meta_device(config, fused=True)

    def step_on(rows):
        batch = train_step.runner.prepare(rows, len(rows))
        train_step.measure(batch, step=1, wants_to_stop=lambda: False)

    binaries = compiled_for(H100, lambda: step_on(rows))
    names = {binary.name for binary in binaries.values()}
    assert names >= {"attend", "query_gradient", "key_gradient", "_forward", "_backward"}
    assert compiled_for(H100, lambda: step_on(rows[3:8])).keys() <= binaries.keys()


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size"),
    [
        (L40, torch.bfloat16, 256),
        *nightly(
            (H100, torch.bfloat16, 128),
            (H100, torch.bfloat16, 256),
            (L40, torch.bfloat16, 128),
            (L40, torch.float32, 128),
        ),
    ],
    ids=str,
)
def test_attention_on_large_heads_fits_in_shared_memory(capability, dtype, head_size):
    pattern, three = AttentionPattern(32, 8, head_size, dtype, causal=True), np.arange(3)
    plan = AttentionPlan([Segment(three, three, three)], torch.device("cpu"))
    kernel = fused.TritonAttention.of(plan, pattern)
    inputs = (torch.zeros(3, *shape, head_size, dtype=dtype) for shape in ((32,), (2, 8)))
    binaries = compiled_for(capability, lambda: outcome(lambda *x: kernel(*x, 0.1), *inputs))
    assert len(binaries) == 3
    if dtype == torch.bfloat16:
        instruction = "wgmma" if capability == H100 else "mma"
        assert all(instruction in x.asm["ptx"] for x in binaries.values()), "no tensor cores"


def test_decoding_and_sampling_compile_for_an_h100_once_for_all_sizes():
    pattern, table = (
        AttentionPattern(32, 8, 128, torch.bfloat16, causal=True),
        np.zeros((9, 999), int),
    )
    keys_values = torch.zeros(1, 2, 8, 128, dtype=torch.bfloat16)

    def step(count):
        rows = np.arange(count)
        plan = DecodePlan(table, torch.from_numpy(table), rows, 99 + 100 * rows, 0 * rows)
        queries = keys_values.new_zeros(count, 32, 128)
        fused.TritonAttention.of(plan, pattern)(queries, keys_values, 0.1)
        fused.FUSED.race_times([torch.Generator()] * count, 32_000, queries.device)

    binaries = compiled_for(H100, lambda: step(1))
    assert {binary.name for binary in binaries.values()} == {"attend", "_merge", "_draw"}
    assert compiled_for(H100, lambda: step(9)).keys() == binaries.keys()


def test_the_recurrent_step_compiles_for_an_h100_once_for_all_sizes():
    sizes = {"key_heads": 16, "value_heads": 32, "key_size": 128, "value_size": 128}
    spec = DeltaNetSpec(**sizes, kernel_size=4, activation="silu", output_norm=None)
    weight = torch.zeros(128)
    weights = MixerWeights(spec, weight, (weight, weight), NormWeights(weight, None, 1e-6))

    def step(count):
        projected = torch.zeros(count, 12_352, dtype=torch.bfloat16)
        slots = torch.zeros(2, count, dtype=torch.int64)
        fused.FUSED.mix_step(projected, weights, (weight, weight), *slots)

    assert len(compiled_for(H100, lambda: [step(count) for count in (1, 16, 33)])) == 1
