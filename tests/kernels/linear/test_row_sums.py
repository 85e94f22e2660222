import pytest
import torch

from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.kernels.linear.quantized import QuantizedRows
from megatron_ptune.kernels.linear.row_sums import RowSumMatrix, RowTable


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("tokens", [0, 1, 8, 9])
def test_both_passes_equal_the_expanded_weights(monkeypatch, tokens, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(37, 13, generator=generator), torch.randn(37, generator=generator)
    rows = QuantizedRows.of("int8", [weight], weight.shape, slice(None), torch.device("cpu"))
    matrix, expanded = (
        RowSumMatrix(RowTable(rows), torch.float32, FrozenMatrix),
        rows.expanded(torch.float32),
    )
    assert torch.equal(matrix.dense(), expanded)
    inputs = torch.randn(13, tokens, generator=generator).T.requires_grad_()
    products = matrix(inputs, bias)
    torch.testing.assert_close(products, inputs @ expanded.T + bias)
    (gradient,) = torch.autograd.grad(products, inputs, products)
    torch.testing.assert_close(gradient, products @ expanded)
