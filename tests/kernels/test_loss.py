import pytest

from megatron_ptune.kernels import loss as loss_kernel
from tests.support.models import VOCAB_SIZE
from tests.support.runs import (
    loss_and_gradient,
    make_config,
    make_train_step,
    relative_error,
)


def test_the_size_of_a_logit_chunk_changes_nothing(tiny, tmp_path, monkeypatch):
    plan, train_step = make_train_step(make_config(tmp_path, tiny("gpt2")))
    loss, gradient = loss_and_gradient(train_step, plan.data.training.rows)
    monkeypatch.setattr(loss_kernel, "LOGITS_PER_CHUNK", 3 * VOCAB_SIZE)
    chunked_loss, chunked_gradient = loss_and_gradient(train_step, plan.data.training.rows)
    assert chunked_loss == pytest.approx(loss, rel=1e-6)
    assert relative_error(chunked_gradient, gradient) < 1e-5
