"""Gated DeltaNet's decoding step in one launch, which reads and writes each state once."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from megatron_ptune.config.specs.architecture import Activation
from megatron_ptune.kernels.fused.triton_activation import value_and_slope
from megatron_ptune.kernels.recurrence.delta_rule import LENGTH_EPSILON
from megatron_ptune.kernels.recurrence.mixing import MixerWeights, States

_LENGTH_EPSILON = tl.constexpr(LENGTH_EPSILON)
_WARPS = 16  # with fewer, a state of the published size leaves a thread no register to spare


@dataclass(frozen=True)
class _Shape:
    key_heads: int
    group: int
    """How many value heads a key head has."""
    key_size: int
    value_size: int
    kernel_size: int
    activation: Activation
    epsilon: float
    block_keys: int
    block_values: int
    block_window: int


def mix_step(
    projected: Tensor, weights: MixerWeights, held: States, sources: Tensor, targets: Tensor
) -> Tensor:
    """The fused form of `kernels.recurrence.mixing.mix_step`."""
    spec, norm = weights.spec, weights.output_norm
    heads = spec.key_heads, spec.value_heads // spec.key_heads
    sizes = spec.key_size, spec.value_size, spec.kernel_size
    blocks = map(triton.next_power_of_2, sizes)
    shape = _Shape(*heads, *sizes, spec.activation, norm.epsilon, *blocks)
    outputs = projected.new_empty(len(projected), spec.value_heads * spec.value_size)
    frozen = weights.convolution, *weights.decay, norm.weight
    tensors = projected.contiguous(), *frozen, *held, sources, targets, outputs
    _step[len(projected), spec.key_heads](*tensors, shape, num_warps=_WARPS)
    return outputs


@triton.jit(do_not_specialize_on_alignment=["sources", "targets"])
def _step(
    projected: tl.tensor,
    convolution: tl.tensor,
    log_rates: tl.tensor,
    decay_biases: tl.tensor,
    norm_weight: tl.tensor,
    matrices: tl.tensor,
    histories: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    outputs: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """One token and one key head, whose value heads share its history and so its program."""
    token, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, writes = tl.load(sources + token), tl.load(targets + token) != 0
    heads: tl.constexpr = shape.key_heads * shape.group
    keys: tl.constexpr = shape.key_heads * shape.key_size
    values: tl.constexpr = heads * shape.value_size
    own_keys = projected + token * (2 * (keys + values + heads))
    own_values, own_heads = own_keys + 2 * keys, own_keys + 2 * (keys + values)
    first_channel = key_head * (2 * shape.key_size + shape.group * shape.value_size)
    convolution += first_channel
    histories += slot * (shape.kernel_size - 1) * (2 * keys + values) + first_channel

    down, across = tl.arange(0, shape.block_keys), tl.arange(0, shape.block_values)
    in_key, in_value = down < shape.key_size, across < shape.value_size
    places = own_keys + key_head * shape.key_size + down
    query = _convolved(places, down, in_key, convolution, histories, writes, shape)
    key = _convolved(
        places + keys, shape.key_size + down, in_key, convolution, histories, writes, shape
    )
    query *= tl.rsqrt((tl.sum(query * query) + _LENGTH_EPSILON) * shape.key_size)
    key *= tl.rsqrt(tl.sum(key * key) + _LENGTH_EPSILON)

    in_state = in_key[:, None] & in_value[None, :]
    for member in range(shape.group):
        head = key_head * shape.group + member
        state_places = matrices + (slot * heads + head) * shape.key_size * shape.value_size
        state_places += down[:, None] * shape.value_size + across[None, :]
        state = tl.load(state_places, in_state, 0.0)
        features = head * shape.value_size + across
        channels = 2 * shape.key_size + member * shape.value_size + across
        value = _convolved(
            own_values + features, channels, in_value, convolution, histories, writes, shape
        )
        strength = tl.sigmoid(tl.load(own_heads + head).to(tl.float32))
        decay = tl.load(own_heads + heads + head).to(tl.float32) + tl.load(decay_biases + head)
        state *= tl.exp(-tl.exp(tl.load(log_rates + head)) * _softplus(decay))
        state += key[:, None] * (strength * (value - tl.sum(key[:, None] * state, 0)))[None, :]
        tl.store(state_places, state, in_state & writes)

        output = tl.sum(query[:, None] * state, 0)
        output *= tl.rsqrt(tl.sum(output * output) / shape.value_size + shape.epsilon)
        gate = tl.load(own_values + values + features, in_value, 0.0).to(tl.float32)
        output *= tl.load(norm_weight + across, in_value, 0.0) * gate * tl.sigmoid(gate)
        tl.store(outputs + token * values + features, output, in_value)


@triton.jit
def _convolved(
    inputs: tl.tensor,
    channels: tl.tensor,
    live: tl.tensor,
    convolution: tl.tensor,
    histories: tl.tensor,
    writes: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """Some channels' activated convolution. Their history moves on by one token."""
    width: tl.constexpr = shape.key_heads * (2 * shape.key_size + shape.group * shape.value_size)
    times = tl.arange(0, shape.block_window)[:, None]
    places, exists = times * width + channels[None, :], (times < shape.kernel_size) & live[None, :]
    earlier = tl.load(histories + places, exists & (times < shape.kernel_size - 1), 0.0)
    latest = tl.load(inputs, live, 0.0).to(tl.float32)
    window = tl.where(times == shape.kernel_size - 1, latest[None, :], earlier)
    total = tl.sum(window * tl.load(convolution + places, exists, 0.0), 0)
    tl.debug_barrier()  # other threads read what this one overwrites
    tl.store(histories + places - width, window, exists & (times > 0) & writes)
    activation: tl.constexpr = shape.activation  # Triton 3.6 cannot pass the string itself
    return value_and_slope(total, activation)[0]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Without the rounding of 1 + exp(x), since a slow decay may have a high rate."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
