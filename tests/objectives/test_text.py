from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.peer import padded_batch, with_prompt
from megatron_ptune.backbones.attention import dispatch
from megatron_ptune.batching.packing import NO_PROMPTS, pack_rows
from megatron_ptune.kernels import loss as loss_kernel
from megatron_ptune.kernels.linear import MATRICES, works
from tests.support.models import VOCAB_SIZE, load_reference
from tests.support.oracles import assert_loss_and_gradient_equal_peft
from tests.support.runs import (
    ECHO_TASK,
    KIND_TASK,
    loss_and_gradient,
    make_config,
    make_train_step,
    relative_error,
    vectors_of,
)

TASKS = [KIND_TASK | {"answer_only_loss": False}, ECHO_TASK]


@pytest.mark.parametrize("share_prefix", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "mistral", "flan-t5"])
def test_a_row_has_the_same_loss_alone_and_packed(tiny, tmp_path, name, share_prefix):
    changes = {"model.share_prefix": share_prefix}
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name), changes, TASKS))
    rows = [*plan.data.training.rows, plan.data.training.rows[0]]
    prompts = train_step.table(step=1)
    packed = train_step.objective.score(rows, prompts, micro_rows=len(rows))
    alone = [train_step.objective.score([row], prompts, micro_rows=1)[0] for row in rows]
    assert [score.loss for score in packed] == pytest.approx([s.loss for s in alone], rel=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama2"])
def test_markers_anywhere_equal_transformers_given_the_same_vectors(tiny, tmp_path, name):
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name), tasks=TASKS))
    loss, gradient = loss_and_gradient(train_step, plan.data.training.rows, micro_rows=4)

    model = load_reference(tiny(name))
    prompts = {task: p.requires_grad_() for task, p in vectors_of(train_step.table).items()}
    words, losses = model.get_input_embeddings().weight, []
    for row in plan.data.training.rows:
        ids = row.text.tolist()
        vectors = torch.stack([words[i] if i >= 0 else prompts[row.task][~i] for i in ids])
        log_probabilities = model(inputs_embeds=vectors[None]).logits[0].log_softmax(-1)
        first = 1 if row.task == "kind" else row.answer_start
        losses += [-log_probabilities[p - 1, ids[p]] for p in range(first, len(ids)) if ids[p] >= 0]
    expected = torch.stack(losses).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient, torch.cat([p.grad for p in prompts.values()])) < 1e-4


def test_a_tasks_common_start_is_packed_once(tiny, tmp_path):
    plan, _ = make_train_step(make_config(tmp_path, tiny("gpt2")))
    rows, cpu = plan.data.training.rows[:4], torch.device("cpu")
    common = 4 + len(plan.tokenizer.encode("Text:"))
    shared = pack_rows(rows, NO_PROMPTS, cpu)
    apart = pack_rows(rows, NO_PROMPTS, cpu, share_prefix=False)
    assert len(apart.text.ids) == sum(map(len, rows))
    assert len(shared.text.ids) == len(apart.text.ids) - 3 * common


def test_the_size_of_a_logit_chunk_changes_nothing(tiny, tmp_path, monkeypatch):
    plan, train_step = make_train_step(make_config(tmp_path, tiny("gpt2")))
    loss, gradient = loss_and_gradient(train_step, plan.data.training.rows)
    monkeypatch.setattr(loss_kernel, "LOGITS_PER_CHUNK", 3 * VOCAB_SIZE)
    chunked_loss, chunked_gradient = loss_and_gradient(train_step, plan.data.training.rows)
    assert chunked_loss == pytest.approx(loss, rel=1e-6)
    assert relative_error(chunked_gradient, gradient) < 1e-5


def test_exact_match_means_that_greedy_decoding_gives_the_answer(tiny, tmp_path):
    changes = {"model.virtual_prompt_style": "no-prompts"}
    plan, train_step = make_train_step(make_config(tmp_path, tiny("gpt2"), changes, TASKS[:1]))
    row = plan.data.validation[0].row
    given = torch.tensor(row.text[None, : row.answer_start], dtype=torch.int64)
    greedy = load_reference(tiny("gpt2")).generate(given, max_new_tokens=3, do_sample=False)[0]
    right = replace(row, text=greedy.numpy().astype(np.int32))
    wrong = replace(right, text=np.append(right.text[:-1], right.text[-1] ^ 1))
    assert [s.exact for s in train_step.objective.score([right, wrong], {}, 2)] == [True, False]


def _saved_bytes(train_step, rows):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.nbytes) or x, lambda x: x
    ):
        result = loss_and_gradient(train_step, rows)
    return sum(sizes), result


@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
@pytest.mark.parametrize(
    "recompute",
    [
        {"granularity": "selective"},
        {"granularity": "full"},
        {"granularity": "full", "method": "uniform", "num_layers": 2},
        {"granularity": "full", "method": "block", "num_layers": 2},
    ],
)
def test_recomputation_keeps_less_and_gives_the_same_gradient(tiny, tmp_path, name, recompute):
    plan, plain = make_train_step(make_config(tmp_path, tiny(name)))
    changes = {f"model.activations_checkpoint_{key}": value for key, value in recompute.items()}
    _, sparing = make_train_step(make_config(tmp_path, tiny(name), changes))
    plain_bytes, (loss, gradient) = _saved_bytes(plain, plan.data.training.rows)
    spared_bytes, (spared_loss, spared_gradient) = _saved_bytes(sparing, plan.data.training.rows)
    assert spared_bytes < 0.8 * plain_bytes
    assert spared_loss == loss
    assert relative_error(spared_gradient, gradient) < 1e-6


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


@pytest.mark.parametrize("handicap", [0, 1000], ids=["folded", "unfolded"])
def test_both_forms_of_cross_attention_equal_peft(tiny, tmp_path, monkeypatch, handicap):
    monkeypatch.setattr(dispatch, "_FOLDING_HANDICAP", handicap)
    assert_loss_and_gradient_equal_peft(tmp_path, tiny("flan-t5"))


@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
def test_what_is_kept_for_backward_grows_no_faster_than_the_rows(tiny, tmp_path, name):
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name)))
    (few, _), (many, _) = (_saved_bytes(train_step, [*plan.data.training.rows] * n) for n in (10, 100))
    assert many < 10.5 * few  # bundles of other sizes pad a little differently
