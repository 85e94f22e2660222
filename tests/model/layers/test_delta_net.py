"""Qwen3.5's recurrent layers, beside transformers on each row alone."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_ptune import UserError, load, train
from megatron_ptune.config.specs.prompt import state_names
from megatron_ptune.data.rows import InputSequence
from megatron_ptune.model.batching.packing import PromptOffsets, pack_sequences
from tests.support.models import VOCAB_SIZE, load_reference
from tests.support.oracles import TOLERANCE
from tests.support.processes import exit_status
from tests.support.runs import (
    DEEP,
    gradients_of,
    make_config,
    make_plan,
    make_train_step,
    records,
    relative_error,
)

START = "Kind: animal fruit tool"
FROM_TEXT = DEEP | {"model.prompt_tuning.new_prompt_init_text": START}


@pytest.fixture(scope="module")
def reference(tiny):
    return load_reference(tiny("qwen3_5"))


def logits_after(model, start, ids):
    return model(torch.tensor([[*start, *ids]])).logits[0, len(start) :]


@pytest.mark.parametrize("shared", [0, 1, 64, 70])
def test_each_packed_row_restarts_from_the_shared_prefix(tiny, tmp_path, reference, shared):
    """Rows end within, at and after the end of a chunk, and one is the prefix itself."""
    _, train_step = make_train_step(make_config(tmp_path, tiny("qwen3_5")))
    stage, draw = train_step.runner.model.stage, np.random.default_rng(0)
    prefix = draw.integers(VOCAB_SIZE, size=shared)
    lengths = [1, 2, 63, 64, 65, 130] + [0] * (shared > 0)
    texts = [np.append(prefix, draw.integers(VOCAB_SIZE, size=n)).astype(np.int32) for n in lengths]
    sequences = [InputSequence("", None, ids, np.arange(len(ids))) for ids in texts]
    batch = pack_sequences(
        sequences, PromptOffsets(), torch.device("cpu"), share_prefix=True, conv_history=2
    )
    assert len(batch.decoder.ids) == shared + sum(lengths)
    with torch.no_grad():
        ours = stage.vocabulary.logits(stage(batch, None, {}))
        expected = torch.cat([logits_after(reference, [], ids.tolist()) for ids in texts])
    assert relative_error(ours, expected) < TOLERANCE


def test_a_deep_prompt_starts_as_its_text_and_has_transformers_gradient(tiny, tmp_path, reference):
    plan, train_step = make_train_step(make_config(tmp_path, tiny("qwen3_5"), FROM_TEXT))
    rows = plan.data.training.rows[:4]
    prompts = train_step.table(step=1).as_leaves()
    loss = train_step.runner.backward(rows, prompts)
    gradients = gradients_of(prompts)["kind"]

    start = torch.tensor([(plan.tokenizer.encode(START) * 2)[:4]])
    with torch.no_grad():
        cache = reference(start, use_cache=True).past_key_values
    leaves = {}
    for number, layer in enumerate(cache.layers):
        if number != 1:
            leaves[number] = [
                x[0].clone().requires_grad_() for x in (layer.recurrent_states, layer.conv_states)
            ]
    losses = []
    for row in rows:
        own = copy.deepcopy(cache)
        for number, (matrix, history) in leaves.items():
            layer = own.layers[number]
            layer.recurrent_states[0], layer.conv_states[0] = matrix.clone(), history.clone()
        own.update_recurrent_state = lambda *_, **__: None  # it would write in place
        ids = torch.tensor(row.decoder_ids[4:]).long()
        logits = reference(ids[None, :-1], past_key_values=own).logits[0]
        first = row.answer_start - 4
        losses.append(F.cross_entropy(logits[first - 1 :], ids[first:], reduction="none"))
    expected = torch.cat(losses).mean()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for number, (matrix, history) in leaves.items():
        our_matrix, our_history = (gradients[name] for name in state_names(number))
        assert relative_error(our_matrix, matrix.grad[0].transpose(0, 1)) < TOLERANCE
        by_kind = history.grad[0, :, 1:].T.split([10, 10, 42], dim=1)
        by_head = torch.cat([x.unflatten(1, (2, -1)) for x in by_kind], dim=2)
        assert relative_error(our_history, by_head) < TOLERANCE


@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 5}, {"max_batch_size": 1}], ids=str)
def test_generation_and_choices_go_on_from_the_trained_state(tiny, tmp_path, reference, options):
    """At a rate of nearly nothing, the prompt still is its text."""
    config = make_config(tmp_path, tiny("qwen3_5"), FROM_TEXT | {"model.optim.lr": 1e-12})
    plan, archive = make_plan(config), train(config)
    start = (plan.tokenizer.encode(START) * 2)[:4]
    choices = ["model.task_templates.0.choices=[fruit, fruit tool, fruit animal, tool]"]
    for overrides in ([], choices):
        model = load(archive, overrides)
        results = model.generate(records(11), compute_logprob=True, **options)
        for row, result in zip(plan.data.training.rows, results, strict=True):
            ids = [*row.decoder_ids[4 : row.answer_start].tolist(), *result.tokens]
            logits = logits_after(reference, start, ids[:-1])[-len(result.tokens) :]
            expected = logits.log_softmax(1)[range(len(logits)), result.tokens]
            assert result.logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)
        manager = model.predictor.runner.manager
        assert manager.reused_tokens > 11 * len(start)
        manager.evict_task("kind")
        assert manager.states.cache.slots_in_use == 0


def test_a_step_takes_few_rows_that_have_many_choices(tuned):
    choices = f"model.task_templates.0.choices={[f'{a} {b}' for a in 'abcdefgh' for b in 'xyzw']}"
    model, batches = load(tuned("qwen3_5"), [choices]), []
    model.predictor.model.stage.register_forward_pre_hook(lambda _, given: batches.append(given[0]))
    model.generate(records(8))
    runs = [run for batch in batches for run in batch.recurrent_runs]
    padded = [run.plan.in_chunks.members.numel() for run in runs]
    assert max(padded) <= 4096


def test_peft_has_no_place_for_a_state(tuned, tmp_path, capsys):
    arguments = ["--format", "peft", "--task", "kind", "--output", tmp_path / "adapter"]
    assert exit_status("export", tuned("deep-qwen3_5"), *arguments) == 2
    assert "no state for recurrent layers" in capsys.readouterr().err


def test_tp_must_divide_the_recurrent_heads(tiny, tmp_path):
    changes = {"model.tensor_model_parallel_size": 4, "trainer.devices": 4}
    with pytest.raises(UserError, match="must divide the 2 key heads of the backbone's recurrent"):
        make_plan(make_config(tmp_path, tiny("qwen3_5"), changes))
