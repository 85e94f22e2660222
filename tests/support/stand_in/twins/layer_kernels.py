"""The fused kernels between the matmuls, the loss, and sampling's noise."""

import torch
import torch.nn.functional as F


def _pulled_back(function, x, gradient):
    with torch.enable_grad():
        x = x.detach().float().requires_grad_()
        return torch.autograd.grad(function(x), x, gradient.float())[0]


def _normed(x, weight, bias, epsilon):
    if bias is None:
        return F.rms_norm(x, weight.shape, weight, epsilon)
    return F.layer_norm(x, weight.shape, weight, bias, epsilon)


def _norm_forward(hidden, branch, total, normed, *norm):
    normed.copy_(_normed(hidden if branch is None else total.copy_(hidden + branch), *norm))


def _norm_backward(total, by_total, by_normed, result, branch_result, *norm):
    result.copy_(_pulled_back(lambda x: _normed(x, *norm), total, by_normed))
    if by_total is not None:
        result += by_total
    if branch_result is not None:
        branch_result.copy_(result)


def _activated(x, activation, gated, *_):
    from megatron_ptune.kernels.activation import activate

    return activate(x.float(), activation, gated, torch.float32)


def _heads(x, query_weight, key_weight, cos, sin, shape):
    *parts, values = x.float().split([shape.heads, shape.key_heads, shape.key_heads], 1)
    if query_weight is not None:
        parts = [
            _normed(y, w, None, shape.epsilon)
            for y, w in zip(parts, (query_weight, key_weight), strict=True)
        ]
    turned, rest = torch.cat(parts, 1).tensor_split([shape.rotated], 2)
    if cos is not None:
        turned = turned * cos + turned.roll(shape.rotated // 2, 2) * sin
    return torch.cat([torch.cat([turned, rest], 2), values], 1)


def _heads_forward(x, queries, keys_values, *rest):
    for target, part in zip(
        (queries, keys_values), _heads(x, *rest).tensor_split([queries.shape[1]], 1), strict=True
    ):
        target.copy_(part.view_as(target))


def _heads_backward(x, by_queries, by_keys, result, *rest):
    x, gradient = (
        torch.zeros_like(result) if x is None else x,
        torch.cat([by_queries, by_keys.flatten(1, 2)], 1),
    )
    result.copy_(_pulled_back(lambda y: _heads(y, *rest), x, gradient))


def _logits(products, bias, labels, first_id, real_tokens):
    columns = torch.arange(products.shape[1])
    logits = (products.float() + (0 if bias is None else bias)).masked_fill(
        columns >= real_tokens, -torch.inf
    )
    return logits, columns == labels[:, None] - first_id


def _statistics(products, bias, labels, log_sums, label_logits, first_id, real_tokens, *_):
    logits, is_label = _logits(products, bias, labels, first_id, real_tokens)
    log_sums.copy_(logits.logsumexp(1))
    label_logits.copy_(logits.where(is_label, 0).sum(1))


def _write_gradient(products, bias, labels, log_sums, first_id, real_tokens, *_):
    logits, is_label = _logits(products, bias, labels, first_id, real_tokens)
    products.copy_((logits - log_sums[:, None]).exp() - is_label.float())


def _draw(seeds, times, *_):
    for seed, row in zip(seeds.tolist(), times, strict=True):
        row.exponential_(generator=torch.Generator().manual_seed(seed))


def _mix_step(projected, convolution, rates, biases, norm, *rest):
    from megatron_ptune.config.specs.architecture import DeltaNetSpec
    from megatron_ptune.kernels.norm import NormWeights
    from megatron_ptune.kernels.recurrence import delta_rule, mixing

    *held, sources, targets, outputs, shape = rest
    same = {name: x for name, x in vars(shape).items() if name in DeltaNetSpec.__annotations__}
    spec = DeltaNetSpec(**same, value_heads=len(rates), output_norm=None)
    decay, norm = delta_rule.DecayWeights(rates, biases), NormWeights(norm, None, shape.epsilon)
    assert ((targets == sources) | (targets == 0)).all(), "programs would race"
    weights = mixing.MixerWeights(spec, convolution, decay, norm)
    outputs.copy_(mixing.mix_step(projected, weights, held, sources, targets))


KERNELS = {
    "triton_mixing._step": _mix_step,
    "triton_race._draw": _draw,
    "triton_norm._forward": _norm_forward,
    "triton_norm._backward": _norm_backward,
    "triton_activation._forward": lambda x, y, *rest: y.copy_(_activated(x, *rest)),
    "triton_activation._backward": lambda x, g, y, *rest: y.copy_(
        _pulled_back(lambda z: _activated(z, *rest), x, g)
    ),
    "triton_heads._forward": _heads_forward,
    "triton_heads._backward": _heads_backward,
    "triton_cross_entropy._statistics": _statistics,
    "triton_cross_entropy._write_gradient": _write_gradient,
}
