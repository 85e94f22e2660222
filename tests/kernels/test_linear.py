import pytest
import torch

from benchmarks.peer import padded_batch, with_prompt
from megatron_ptune.kernels.linear import MATRICES, works
from tests.support.models import load_reference
from tests.support.runs import (
    loss_and_gradient,
    make_config,
    make_train_step,
    relative_error,
    vectors_of,
)


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "flan-t5"])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), (16, torch.float16)])
def test_half_precision_errs_about_as_little_as_pefts(tiny, tmp_path, name, precision, dtype):
    plan, exact = make_train_step(make_config(tmp_path, tiny(name)))
    _, half = make_train_step(make_config(tmp_path, tiny(name), {"trainer.precision": precision}))
    _, gradient = loss_and_gradient(exact, plan.data.training.rows)
    _, half_gradient = loss_and_gradient(half, plan.data.training.rows)
    peer, prompt = with_prompt(load_reference(tiny(name)), vectors_of(exact.table)["kind"])
    with torch.autocast("cpu", dtype):
        loss = peer(**padded_batch(plan.data.training.rows)).loss
    loss.backward()
    assert half_gradient.dtype == torch.float32
    assert 0 < (half_gradient - gradient).norm() < 2 * (prompt.grad - gradient).norm()


@pytest.mark.parametrize("matmul", ["onednn", "onednn-packed"])
@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
def test_every_matrix_routine_gives_the_same_gradient(tiny, tmp_path, name, matmul):
    if not works(MATRICES[matmul], torch.device("cpu"), torch.float32):
        pytest.skip("this build of PyTorch has no oneDNN")
    plan, plain = make_train_step(make_config(tmp_path, tiny(name)))
    _, other = make_train_step(make_config(tmp_path, tiny(name), {"model.matmul": matmul}))
    (_, expected), (_, gradient) = (
        loss_and_gradient(t, plan.data.training.rows) for t in (plain, other)
    )
    assert relative_error(gradient, expected) < 1e-4
