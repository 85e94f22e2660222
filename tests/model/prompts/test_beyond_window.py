"""`visible_beyond_window`, against transformers with the first columns of its masks opened."""

import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_ptune import UserError, load, train
from megatron_ptune.data.records import Record
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.tasks.objective import row_encoder_for
from tests.support.models import edit_config
from tests.support.processes import exit_status
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    KIND_TASK,
    READING_TASKS,
    WINDOW_TASKS,
    loss_and_gradient,
    make_config,
    make_plan,
    make_train_step,
    read_metrics,
    records,
    relative_error,
    write_rows,
)
from tests.support.teachers import taught_config

HIDDEN = KIND_TASK | {"visible_beyond_window": False}
LONG_ROW = {"taskname": "kind", "text": " ".join(["a"] * 50), "label": "fruit"}


def eager(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, attn_implementation="eager").eval()


@contextmanager
def prompted(model, prompt, *, visible):
    """The first tokens' keys and values become the prompt's."""
    source = sys.modules[type(model).__module__]
    attend = source.eager_attention_forward

    def with_prompt(module, queries, keys, values, mask, **options):
        ours = torch.as_tensor(prompt[f"keys_values_{module.layer_idx}"]).permute(1, 2, 0, 3)
        length = ours.shape[2]
        keys, values = torch.cat([ours, torch.cat([keys, values])[:, :, length:]], dim=2)[:, None]
        if visible and mask is not None:
            mask = mask.clone()
            mask[..., :length] = 0
        return attend(module, queries, keys, values, mask, **options)

    with patch.object(source, "eager_attention_forward", with_prompt):
        yield


def outputs_of(model, prompt, ids, *, visible):
    with prompted(model, prompt, visible=visible):
        return model(torch.tensor(ids[None]).long().clamp(min=0))[0][0]


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gemma3"])
def test_each_task_of_a_batch_trains_with_its_own_view(tiny, tmp_path, name):
    plan, step = make_train_step(make_config(tmp_path, tiny(name), DEEP, WINDOW_TASKS))
    loss, gradient = loss_and_gradient(step, plan.data.training.rows, micro_rows=4)

    model, losses = eager(tiny(name)), []
    prompts = {
        task: {key: torch.tensor(x, requires_grad=True) for key, x in prompt.items()}
        for task, prompt in step.table.finished().items()
    }
    for row in plan.data.training.rows:
        logits = outputs_of(
            model, prompts[row.task], row.decoder_ids[:-1], visible=row.task == "kind"
        )
        answer = torch.tensor(row.decoder_ids[row.answer_start :]).long()
        losses.append(F.cross_entropy(logits[row.answer_start - 1 :], answer, reduction="none"))
    expected = torch.cat(losses).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    slopes = [layer.grad for prompt in prompts.values() for layer in prompt.values()]
    assert relative_error(gradient, torch.cat(slopes)) < 1e-4


@pytest.mark.parametrize("name", ["mistral", "gemma3"])
def test_a_stored_prompt_generates_as_it_was_tuned(tiny, tmp_path, name):
    config = make_config(tmp_path, tiny(name), DEEP, WINDOW_TASKS)
    rows, archive, model = make_plan(config).data.training.rows, train(config), eager(tiny(name))
    options = {"tokens_to_generate": 12, "max_batch_size": 3, "compute_logprob": True}
    results = load(archive).generate(records(11, ["kind", "echo"]), **options)
    tasks = read_archive(archive).tasks
    for row, result in zip(rows, results, strict=True):
        text = np.append(row.decoder_ids[: row.answer_start], result.tokens[:-1])
        logits = outputs_of(model, tasks[row.task].prompt, text, visible=row.task == "kind")
        logprobs, tokens = logits[row.answer_start - 1 :].log_softmax(dim=1).max(dim=1)
        assert result.tokens == tokens.tolist()
        assert result.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_an_encoder_sees_it_from_every_position(tiny, tmp_path):
    folder, task = tiny("modernbert"), READING_TASKS[0] | {"visible_beyond_window": True}
    plan, step = make_train_step(make_config(tmp_path, folder, DEEP, [task]))
    model, prompt = eager(folder, transformers.AutoModel), step.table.finished()["kind"]
    row = max(plan.data.training.rows, key=len)
    parts = {key: torch.tensor(x) for key, x in prompt.items()}
    ours = step.runner.model.stage(step.runner.pack({0: row}).microbatch, None, parts)
    visible, hidden = (
        outputs_of(model, prompt, row.encoder_ids, visible=x)[4:] for x in (True, False)
    )
    assert relative_error(ours, visible) < 1e-4 < relative_error(ours, hidden)


@pytest.mark.parametrize(
    ("name", "task", "count"),
    [("mistral", KIND_TASK, 4), ("mistral", HIDDEN, 0), ("gemma3", KIND_TASK, 0)],
)
def test_it_is_the_default_where_no_layer_would_see_the_prompt(tiny, tmp_path, name, task, count):
    plan = make_plan(make_config(tmp_path, tiny(name), DEEP, [task]))
    assert plan.prompts.tasks["kind"].global_keys == count
    assert plan.record.config["model"]["task_templates"][0]["visible_beyond_window"] == bool(count)


def with_long_rows(folder, config):
    config["model"]["data"] = {"train_ds": write_rows(folder / "long.jsonl", [LONG_ROW] * 4)}
    return config


def test_a_default_deep_prompt_learns_from_rows_of_any_length(tiny, tmp_path):
    config = with_long_rows(tmp_path, make_config(tmp_path, tiny("mistral"), DEEP))
    train(config)
    assert min(read_metrics(config, "grad_norm")) > 0


@pytest.mark.parametrize(("changes", "task"), [({}, KIND_TASK), (DEEP, HIDDEN)])
def test_just_those_rows_are_refused_that_give_no_gradient(tiny, tmp_path, changes, task):
    config = make_config(tmp_path, tiny("mistral"), changes, [task | {"tokens_to_generate": 1}])
    plan, step = make_train_step(config)
    encoder = row_encoder_for(
        plan.prompts.tasks["kind"], plan.tokenizer, plan.backbone.architecture
    )
    outcomes = set()
    for words in range(22, 38):
        record = LONG_ROW | {"text": " ".join(["a"] * words)}
        _, gradient = loss_and_gradient(step, [encoder.encode(Record("a row", record))])
        config["model"]["data"] = {"train_ds": write_rows(tmp_path / "one.jsonl", [record])}
        refusal = pytest.raises(UserError, match="cannot affect the answers of 1 row")
        with nullcontext() if gradient.any() else refusal:
            make_plan(config)
        outcomes.add(bool(gradient.any()))
    assert outcomes == {True, False}


def test_a_shallow_prompt_answers_no_row_that_it_cannot_affect(tiny, tmp_path):
    config = make_config(tmp_path / "first", tiny("mistral"))
    short = write_rows(tmp_path / "short.jsonl", [LONG_ROW | {"text": "a"}])
    config["model"]["data"] = {"train_ds": short}
    model = load(train(config))
    with pytest.raises(UserError, match="the prompt cannot affect its answer"):
        model.generate([LONG_ROW])
    near = KIND_TASK | {"prompt_template": "Text: {text}<|VIRTUAL_PROMPT_0|> Kind: {label}"}
    config = with_long_rows(tmp_path, make_config(tmp_path, tiny("mistral"), tasks=[near]))
    assert len(load(train(config)).generate([LONG_ROW])) == 1


@pytest.mark.parametrize("task", [KIND_TASK, HIDDEN])
def test_one_such_row_among_many_is_refused_unless_it_is_cut(tiny, tmp_path, task):
    config = make_config(tmp_path, tiny("mistral"), tasks=[task | {"truncate_field": "text"}])
    rows = write_rows(tmp_path / "rows.jsonl", [*records(10), LONG_ROW])
    config["model"]["data"] = {"train_ds": rows}
    with pytest.raises(UserError, match=r"answers of 1 row: .*line 11.*max_seq_length"):
        make_plan(config)
    config["model"]["data"]["max_seq_length"] = 37
    assert len(make_plan(config).data.training.rows) == 11


def test_a_prompt_that_was_stored_without_it_goes_on_so(tiny, tmp_path, caplog):
    config = make_config(tmp_path, tiny("mistral"), DEEP, [HIDDEN])
    train(config)
    del config["model"]["task_templates"][0]["visible_beyond_window"]
    archive = train(config, ["trainer.max_steps=4"])
    caplog.clear()
    (hidden,), (visible,) = (
        load(archive, x).generate([LONG_ROW], tokens_to_generate=1, compute_logprob=True)
        for x in ([], ["model.task_templates.0.visible_beyond_window=true"])
    )
    assert caplog.text.count("the prompt cannot affect its answer") == 1
    assert hidden.logprobs != visible.logprobs


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [("gpt2", DEEP, "without a sliding window"), ("gemma3", {}, "with prompt-tuning")],
)
def test_it_is_not_silently_ignored(tiny, tmp_path, caplog, name, changes, reason):
    make_plan(make_config(tmp_path, tiny(name), changes, WINDOW_TASKS[:1]))
    assert f"visible_beyond_window has no effect {reason}" in caplog.text


def test_it_is_lost_neither_to_peft_nor_in_a_later_run(tiny, tmp_path, capsys):
    archive = train(make_config(tmp_path / "first", tiny("mistral"), DEEP, WINDOW_TASKS[:1]))
    assert exit_status("export", archive, "--format", "peft", "--output", tmp_path / "peft") != 0
    assert "PEFT's prefixes leave a sliding window" in capsys.readouterr().err
    short = ["--output", tmp_path / "peft", "model.data.max_seq_length=9"]
    assert exit_status("export", archive, "--format", "peft", *short) == 0
    changes = DEEP | {"model.restore_path": str(archive)}
    plan = make_plan(make_config(tmp_path / "next", tiny("mistral"), changes, DEEP_TASKS))
    assert plan.existing_tasks["kind"].spec.global_keys == 4
    with pytest.raises(UserError, match="was tuned with visible_beyond_window True"):
        make_plan(make_config(tmp_path / "next", tiny("mistral"), changes, [HIDDEN, DEEP_TASKS[1]]))
    again = changes | {"model.new_tasks": ["kind"]}
    for task, count in ((KIND_TASK, 4), (HIDDEN, 0)):
        plan = make_plan(make_config(tmp_path / "again", tiny("mistral"), again, [task]))
        assert plan.prompts.tasks["kind"].global_keys == count


def test_a_window_that_no_row_can_outgrow_is_none(copy_of, tmp_path, caplog):
    edit_config(folder := copy_of("mistral"), sliding_window=262144)
    make_plan(make_config(tmp_path, folder, DEEP, WINDOW_TASKS))
    assert "has no effect without a sliding window" in caplog.text


def test_a_teacher_must_not_lose_sight_of_its_text(tiny, tmp_path, caplog):
    make_plan(taught_config(tmp_path, tiny("mistral"), DEEP))
    assert "No setting keeps that text in view" in caplog.text
    config = with_long_rows(tmp_path, taught_config(tmp_path, tiny("mistral"), DEEP))
    with pytest.raises(UserError, match=r"the teacher's text for .* cannot affect the answers"):
        make_plan(config)
