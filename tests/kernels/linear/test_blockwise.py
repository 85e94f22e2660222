import pytest
import torch

from megatron_ptune.kernels.linear import blockwise
from megatron_ptune.kernels.linear.published import GroupedRows
from megatron_ptune.kernels.linear.quantized import QuantizedRows


def held_rows(kind):
    if kind == "grouped":
        codes, scales = torch.randint(100, (37, 64), dtype=torch.uint8), torch.rand(37, 4) / 50
        return GroupedRows(
            codes=codes,
            scales=scales,
            zeros=50 * scales,
            groups=None,
            pairs=None,
            columns=64,
            width=64,
        )
    if kind == "nf4":
        pytest.importorskip("bitsandbytes")
    return QuantizedRows.of(
        kind, [torch.randn(37, 64)], (37, 64), slice(0, 64), torch.device("cpu")
    )


@pytest.mark.parametrize("kind", ["nf4", "fp8", "grouped"])
@pytest.mark.parametrize("tokens", [0, 1, 128, 129])
def test_both_passes_equal_the_expanded_weights(monkeypatch, kind, tokens):
    monkeypatch.setattr(blockwise, "_BLOCK_VALUES", 10 * 64)
    torch.manual_seed(0)
    rows, bias = held_rows(kind), torch.randn(37)
    expanded, inputs = rows.expanded(torch.float32), torch.randn(tokens, 64, requires_grad=True)
    products = blockwise.BlockwiseMatrix(rows, torch.float32)(inputs, bias)
    torch.testing.assert_close(products, inputs @ expanded.T + bias)
    (gradient,) = torch.autograd.grad(products, inputs, products)
    torch.testing.assert_close(gradient, products @ expanded)
