"""The real flash-linear-attention under our call: its values, its launches and its waits."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ptune.config.specs.architecture import DeltaNetSpec, NormSpec
from megatron_ptune.kernels.agreement import DisagreementError, outcome
from megatron_ptune.kernels.recurrence.delta_rule import DecayWeights, DeltaInputs, delta_rule
from megatron_ptune.kernels.recurrence.delta_trial import DeltaTrial
from megatron_ptune.kernels.recurrence.linear_attention import LinearAttention, is_installed
from megatron_ptune.kernels.recurrence.plan import RecurrencePlan, Span
from tests.support.devices import GPUS, TRITON_DEVICE, runs_triton
from tests.support.dry_runs import launches_replaced
from tests.support.runs import relative_error

pytestmark = [
    pytest.mark.timeout(900),  # on a GPU, it first tunes its kernels
    pytest.mark.skipif(not is_installed(), reason="needs fla-core"),
    pytest.mark.filterwarnings("ignore:Triton is not supported on current platform"),
    pytest.mark.filterwarnings("ignore:overflow encountered in exp2"),  # where it then masks
]

KEY_HEADS, GROUP, KEY_SIZE, VALUE_SIZE = 2, 2, 6, 10
HEADS = KEY_HEADS * GROUP
# Two given states, a branch within a stretch, and a kept state within another.
TREE = [
    Span(range(70), ~1),
    Span(range(70, 75), ~0),
    Span(range(75, 141), 67),
]
DECODING = [Span(range(row, row + 1), ~(1 - row)) for row in range(2)]
PLANS = {"tree": (TREE, [140, 72, 69]), "decoding": (DECODING, [0, 1])}


def needs_kernels(test):
    for mark in runs_triton:
        test = mark(test)
    return test


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "")  # so that it is restored afterwards
    monkeypatch.delenv("TRITON_F32_DEFAULT")


@pytest.fixture
def runnable(monkeypatch):
    """Triton's interpreter cannot time a kernel, and counts a loop in Python's own integers."""
    if GPUS:
        return
    import triton.language as tl
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    def counted(*bounds):
        return (tl.full((), x, tl.int32) for x in range(*bounds))

    monkeypatch.setattr(chunk_delta_h, "range", counted, raising=False)
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda _, __, ___, measure: measure())


def problem(name, device):
    """A function of a rule and of tensors, and those tensors."""
    stretches, kept = PLANS[name]
    plan, generator = RecurrencePlan(stretches, kept, 3, device), torch.Generator().manual_seed(1)
    shapes = (KEY_HEADS, 2, KEY_SIZE), (KEY_HEADS, GROUP, VALUE_SIZE), (HEADS,), (HEADS,)
    shapes = [*((plan.num_tokens, *x) for x in shapes), (2, HEADS, KEY_SIZE, VALUE_SIZE)]
    tensors = [torch.randn(x, generator=generator).to(device) for x in shapes]
    decay = DecayWeights(*(torch.linspace(x, 1, HEADS, device=device) for x in (-5, -1)))
    return lambda rule, *x: rule(DeltaInputs(*x[:4]), decay, x[4], plan), tensors


@needs_kernels
@pytest.mark.parametrize("name", PLANS)
def test_outputs_and_kept_states_are_the_plain_ones(runnable, name):
    run, tensors = problem(name, TRITON_DEVICE)
    with torch.no_grad():
        found, expected = (run(x, *tensors) for x in (LinearAttention(torch.float32), delta_rule))
    assert max(map(relative_error, found, expected)) < 1e-4


@needs_kernels
def test_gradients_are_the_plain_ones(runnable):
    run, tensors = problem("tree", TRITON_DEVICE)
    rules = LinearAttention(torch.float32), delta_rule
    found, expected = (outcome(partial(run, rule), *tensors) for rule in rules)
    assert max(map(relative_error, found, expected)) < 1e-4


@pytest.mark.nightly
@needs_kernels
def test_the_start_up_check_passes_half_precision_but_no_lost_gradient(runnable):
    sizes = {"key_heads": 1, "value_heads": 2, "key_size": 128, "value_size": 128, "kernel_size": 4}
    spec = DeltaNetSpec(**sizes, activation="silu", output_norm=NormSpec(kind="rms", epsilon=1e-6))
    trial, rule = DeltaTrial(spec, TRITON_DEVICE), LinearAttention(torch.float16)
    trial.forward(rule)
    trial.backward(rule)

    def forgetful(inputs, *rest):
        decays = inputs.decays.detach() + 0 * inputs.decays
        return delta_rule(inputs._replace(decays=decays), *rest)

    trial.forward(forgetful)
    with pytest.raises(DisagreementError):
        trial.backward(forgetful)


class Launches(TorchDispatchMode):
    """Fails a copy between devices. On the meta device, reading a value fails by itself."""

    def __init__(self):
        super().__init__()
        self.kernels = Counter()

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        assert not any(torch.is_tensor(x) and x.is_cpu and x.ndim for x in arguments), operation
        return operation(*arguments, **(options or {}))

    def launch(self, kernel, *_):
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        self.kernels[kernel.__name__] += 1


@pytest.mark.parametrize(("name", "most"), [("tree", 2 * 17), ("decoding", 1)])
def test_the_library_launches_few_kernels_and_never_waits(name, most):
    run, tensors = problem(name, torch.device("meta"))
    run, launches = partial(run, LinearAttention(torch.bfloat16)), Launches()
    tensors = [x.requires_grad_() for x in tensors]
    with launches_replaced(lambda *_: None):
        run(*tensors)  # the plan makes its own copies, from pinned memory
    with launches_replaced(launches.launch), launches, torch.set_grad_enabled(name == "tree"):
        outputs, states = run(*tensors)
        if outputs.requires_grad:
            (outputs.sum() + states.sum()).backward()
    assert 0 < launches.kernels.total() <= most, launches.kernels
