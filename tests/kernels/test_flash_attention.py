"""Our side of the call to FlashAttention, with the kernel's documented result in its place."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from megatron_ptune import load
from megatron_ptune.kernels import flash_attention as flash
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    loss_and_gradient,
    make_config,
    make_train_step,
    records,
    relative_error,
)

CPU = torch.device("cpu")


@pytest.fixture
def calls(monkeypatch):
    made, real = [], flash.varlen_attn

    def reference(*arguments, scale, window_size, **options):
        # On the meta device, PyTorch's own function checks the arguments.
        on_meta = [x.to("meta") if torch.is_tensor(x) else x for x in arguments]
        real(*on_meta, scale=scale, window_size=window_size, **options)
        queries, keys, values, query_bounds, key_bounds, *longest = arguments
        assert (query_bounds.dtype, key_bounds.dtype) == (torch.int32, torch.int32)
        assert longest == [query_bounds.diff().max(), key_bounds.diff().max()]
        outputs, (left, right) = [], window_size
        for rows, seen in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
            q, k, v = queries[slice(*rows)], keys[slice(*seen)], values[slice(*seen)]
            mask = causal_lower_right(len(q), len(k))._materialize() if right == 0 else None
            if left >= 0:
                mask = mask.triu(len(k) - len(q) - left)
            heads = (x.transpose(0, 1) for x in (q, k, v))
            outputs.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, **options))
        made.append(window_size)
        return torch.cat(outputs, dim=1).transpose(0, 1)

    monkeypatch.setattr(flash, "varlen_attn", reference)
    return made


def use_flash(stage):
    """A CPU's runtime never asks for it."""
    stage.runtime = replace(stage.runtime, flash=True)
    stage._encoder_backend.flash = stage._decoder_backend.flash = True


@pytest.mark.parametrize(
    ("name", "changes", "tasks", "window"),
    [
        ("gpt2", {}, [KIND_TASK, ECHO_TASK | {"answer_only_loss": False}], (-1, 0)),
        ("llama2", DEEP, DEEP_TASKS, (-1, 0)),
        ("mistral", {}, [KIND_TASK], (8, 0)),
        ("flan-t5", {}, [KIND_TASK], (-1, -1)),
    ],
)
def test_training_equals_the_padded_form(tiny, tmp_path, calls, name, changes, tasks, window):
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name), changes, tasks))
    loss, gradient = loss_and_gradient(train_step, plan.data.training.rows)
    use_flash(train_step.runner.model.stage)
    flash_loss, flash_gradient = loss_and_gradient(train_step, plan.data.training.rows)
    assert set(calls) == {window}
    assert flash_loss == pytest.approx(loss, rel=1e-5)
    assert relative_error(flash_gradient, gradient) < 1e-4


@pytest.mark.parametrize("name", ["mistral", "deep-t5"])
def test_decoding_equals_the_padded_form(tuned, calls, name):
    model = load(tuned(name), ["model.task_templates.0.choices=[fruit, animal, tool]"])
    use_flash(model.predictor.model.stage)
    rows = records(7, ["kind", "echo"])
    options = {"max_batch_size": 3, "compute_logprob": True}
    padded = model.generate(rows, enable_flash_decode=False, **options)
    assert not calls
    for ours, expected in zip(model.generate(rows, **options), padded, strict=True):
        assert ours.logprobs == pytest.approx(expected.logprobs, rel=1e-4)
    assert calls


@pytest.mark.parametrize("groups_key_heads", {False, flash._GROUPS_KEY_HEADS})
def test_the_trial_passes_a_right_kernel(calls, monkeypatch, groups_key_heads):
    monkeypatch.setattr(flash, "_GROUPS_KEY_HEADS", groups_key_heads)
    assert flash.flash_works(CPU, torch.float32, (4, 2, 8), window=100)


def test_the_trial_fails_a_missing_or_a_wrong_kernel(monkeypatch):
    assert not flash.flash_works(CPU, torch.float32, (4, 2, 8), None)
    monkeypatch.setattr(flash, "varlen_attn", lambda q, k, v, *_, **__: q + 0 * (k + v).sum())
    assert not flash.flash_works(CPU, torch.float32, (4, 2, 8), None)
