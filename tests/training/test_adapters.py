"""Training adapters: their start, their settings, resuming, and going on from a stored one."""

import numpy as np
import pytest

from megatron_ptune import UserError, load, train
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.formats.storage.checkpoint import read_checkpoint
from megatron_ptune.training.check import memory
from tests.support.models import write_model
from tests.support.processes import ptune
from tests.support.runs import (
    DEEP,
    DEEP_LORA,
    DEEP_TASKS,
    KEEP,
    KIND_TASK,
    LORA,
    READING_TASKS,
    make_config,
    make_plan,
    make_train_step,
    read_metrics,
    records,
    results,
    run_folder,
    write_rows,
)
from tests.support.teachers import taught_config
from tests.support.worker import train_until

UNTUNED = {"model.virtual_prompt_style": "no-prompts"}
STILL = {"trainer.max_steps": 1, "model.optim.lr": 1e-20, "model.optim.adapter_lr": 1e-20}
LONG = {"trainer.max_steps": 30, f"{KEEP}.save_best_model": False, "model.optim.lr": 0.02}


def last_loss(config):
    train(config)
    return read_metrics(config, "val_loss")[-1]


@pytest.mark.parametrize("name", ["llama3", "flan-t5"])
def test_an_adapter_starts_as_the_backbone_and_learns(tiny, tmp_path, name):
    untuned, still, tuned = (
        last_loss(make_config(tmp_path / str(number), tiny(name), changes))
        for number, changes in enumerate([UNTUNED, LORA | STILL, LORA | LONG])
    )
    assert still == pytest.approx(untuned, rel=1e-5)
    assert tuned < untuned - 1
    report = load(tmp_path / "2/run").evaluate(tmp_path / "2/valid.jsonl")
    assert report["loss"] == pytest.approx(tuned, rel=1e-4)


def test_every_objective_of_bert_trains_an_adapter(tiny, tmp_path):
    config = make_config(tmp_path, tiny("bert"), LORA, READING_TASKS)
    archive = train(config)
    for task in read_archive(archive).tasks.values():
        assert task.arrays["lora_b_0_query"].any()
    report = load(archive).evaluate(tmp_path / "valid.jsonl")
    assert report["loss"] == pytest.approx(read_metrics(config, "val_loss")[-1], rel=1e-4)


def test_the_estimate_of_memory_has_the_whitening(tiny, tmp_path):
    plan, step = make_train_step(make_config(tmp_path, tiny("llama3"), LORA))
    held = sum(x.nbytes for name, x in step.table.named_buffers() if name.endswith("_shrinking"))
    assert memory._whitening(plan, plan.placement.stages[0]) == held


def test_an_adapter_learns_from_a_teacher(tiny, tmp_path):
    still, tuned = (
        last_loss(taught_config(tmp_path / str(number), tiny("gpt2"), LORA | changes))
        for number, changes in enumerate([STILL, LONG])
    )
    assert tuned < 0.8 * still


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_an_adapter_trains_over_quantised_weights(tiny, tmp_path, kind):
    config = make_config(tmp_path, tiny("llama3"), LORA | LONG | {"model.quantization": kind})
    loss = last_loss(config)
    assert loss < read_metrics(config, "val_loss")[0] - 1
    report = load(run_folder(config)).evaluate(tmp_path / "valid.jsonl")
    assert report["loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "targets", "expected"),
    [
        ("gpt2", "attention", {"query_key_value", "output"}),
        ("llama3", "mlp", {"gate", "up", "down"}),
        ("mixtral", "all", {"query", "key", "value", "output"}),
    ],
)
def test_targets_choose_the_projections(tiny, tmp_path, name, targets, expected):
    plan = make_plan(make_config(tmp_path, tiny(name), LORA | {"model.lora.targets": targets}))
    assert {array.split("_", 3)[3] for array in plan.prompts.arrays["kind"]} == expected


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("mixtral", {"model.lora.targets": "mlp"}, "experts, which stay frozen"),
        ("gpt2", {"model.optim.name": "muon"}, "or adapter. Use adamw"),
        ("gpt2", {"model.lora.rank": 0}, "model.lora.rank"),
        ("gpt2", {"model.nemo_path": "out.nemo"}, "no place for an adapter"),
    ],
)
def test_what_cannot_be_trained_is_refused(tiny, tmp_path, name, changes, reason):
    with pytest.raises(UserError, match=reason):
        make_plan(make_config(tmp_path, tiny(name), LORA | changes))


def test_a_prompt_and_an_adapter_have_their_own_rates(tiny, tmp_path):
    def arrays(folder, changes):
        config = make_config(tmp_path / folder, tiny("gpt2"), DEEP_LORA | STILL | changes)
        return read_archive(train(config)).tasks["kind"].arrays

    still, moved = arrays("still", {}), arrays("moved", {"model.optim.adapter_lr": 0.1})
    assert np.array_equal(moved["keys_values_0"], still["keys_values_0"])
    assert np.abs(moved["lora_b_0_down"]).max() > 0.01 > np.abs(still["lora_b_0_down"]).max()


def test_queries_and_keys_take_smaller_steps_only_where_logits_are_large(tiny, tmp_path):
    def first_steps(name):
        """Adam's first step moves each entry of B by the rate, in its units."""
        config = make_config(tmp_path / name, tiny(name), LORA | {"trainer.max_steps": 1})
        arrays = read_archive(train(config)).tasks["kind"].arrays
        return {x[len("lora_b_") :]: np.abs(b).max() for x, b in arrays.items() if "lora_b" in x}

    usual, sharp = first_steps("llama3"), first_steps("sharp-llama3")
    shares = {name: sharp[name] / step for name, step in usual.items()}
    # The queries' weights are 20 times as large, and so would their steps be.
    assert shares.pop("1_query") / 20 == pytest.approx(shares["1_key"], rel=0.01)
    assert 0.2 < shares.pop("1_key") < 0.6
    assert list(shares.values()) == pytest.approx([1] * len(shares), rel=0.01)


def test_damping_leaves_a_stored_adapter_as_it_is(tiny, tmp_path):
    first = make_config(tmp_path / "first", tiny("sharp-llama3"), LORA | LONG)
    expected = last_loss(first)
    again = STILL | {"model.restore_path": str(run_folder(first)), "model.new_tasks": ["kind"]}
    config = make_config(tmp_path / "again", tiny("sharp-llama3"), LORA | again)
    assert last_loss(config) == pytest.approx(expected, rel=1e-5)


def test_a_resumed_run_keeps_its_whitening_and_its_rank(tiny, tmp_path):
    changes = DEEP_LORA | {"trainer.max_steps": 5}
    whole, broken = (make_config(tmp_path / x, tiny("gpt2"), changes, DEEP_TASKS) for x in "ab")
    train(whole)
    train_until(broken, 2)
    (checkpoint,) = (run_folder(broken) / "checkpoints").glob("step_*")
    stored = read_checkpoint(checkpoint).shards.joined()
    assert stored["parameters/prompts.1.lora_a_0_down_shrinking"].any()
    for change in ("model.lora.rank=4", "model.lora=null"):
        with pytest.raises(UserError, match=r"model\.lora was .*'rank': 3"):
            train(broken, [change])
    train(broken)
    assert results(broken) == results(whole)


def test_adams_moments_of_a_recurrent_state_resume_in_their_places(tiny, tmp_path):
    whole, broken = (make_config(tmp_path / x, tiny("qwen3_5"), DEEP_LORA) for x in "ab")
    train(whole)
    train_until(broken, 2)
    train(broken)
    assert results(broken) == results(whole)


def test_a_stored_adapter_goes_on_from_where_it_was_at_any_higher_rank(tiny, tuned, tmp_path):
    stored = tuned("lora-gpt2")
    again = STILL | {"model.restore_path": str(stored), "model.new_tasks": ["kind"]}
    config = make_config(tmp_path, tiny("gpt2"), LORA | again | {"model.lora.rank": 5})
    expected = load(stored).evaluate(tmp_path / "valid.jsonl")["loss"]
    assert last_loss(config) == pytest.approx(expected, rel=1e-5)
    for change, fix in [("rank=2", "model.lora.rank=3"), ("targets=mlp", "Set that to all")]:
        with pytest.raises(UserError, match=fix):
            train(config, [f"model.lora.{change}"], restart=True)


def test_a_stored_prompt_can_gain_an_adapter_but_not_lose_one(tiny, tuned, tmp_path):
    again = STILL | {"model.restore_path": str(tuned("deep-gpt2")), "model.new_tasks": ["kind"]}
    config = make_config(tmp_path / "both", tiny("gpt2"), DEEP_LORA | again)
    expected = load(tuned("deep-gpt2")).evaluate(tmp_path / "both/valid.jsonl")["loss"]
    assert last_loss(config) == pytest.approx(expected, rel=1e-5)
    again["model.restore_path"] = str(run_folder(config))
    with pytest.raises(UserError, match="has an adapter of rank 3"):
        train(make_config(tmp_path / "less", tiny("gpt2"), DEEP | again))


def test_a_stored_adapter_can_gain_a_prefix(tiny, tuned, tmp_path):
    again = STILL | {"model.restore_path": str(tuned("lora-gpt2")), "model.new_tasks": ["kind"]}
    both = read_archive(train(make_config(tmp_path, tiny("gpt2"), DEEP_LORA | again))).tasks["kind"]
    assert both.spec.depth == "layers"
    for name, array in read_archive(tuned("lora-gpt2")).tasks["kind"].arrays.items():
        assert both.arrays[name] == pytest.approx(array, abs=1e-6)


@pytest.mark.parametrize(
    ("width", "layers", "rate"), [(24, 3, 0.003), (24, 48, 0.0015), (1536, 3, 0.0015)]
)
def test_the_rate_falls_with_depth_and_width(tmp_path, width, layers, rate):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "head_dim": 6}
    plan = make_plan(
        make_config(tmp_path, write_model(tmp_path / "model", "llama3", **sizes), LORA)
    )
    assert plan.hyperparameters.at(embedding_rms=7.0)[1].lr == rate


def test_an_adapter_alone_has_adapter_lr_before_lr(tiny, tmp_path, caplog):
    rates = {"model.optim.lr": 0.1, "model.optim.adapter_lr": 0.002}
    assert make_train_step(make_config(tmp_path, tiny("gpt2"), LORA | rates))[1].peak_lr == 0.002
    assert "model.optim.lr has no effect" in caplog.text


def test_the_untuned_baseline_has_no_adapter(tiny, tmp_path):
    config = make_config(tmp_path / "a", tiny("gpt2"), LORA | LONG | {"exp_manager.report_rows": 5})
    train(config)
    untuned = last_loss(make_config(tmp_path / "b", tiny("gpt2"), UNTUNED))
    assert f"{untuned:.3f}" in (run_folder(config) / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "overrides", "method"),
    [
        ("gpt2", [], "lora"),
        ("flan-t5", ["model.lora.rank=4", "model.optim.adapter_lr=0.001"], "lora"),
        ("bert", [], "lora"),
        ("gpt2", ["model.virtual_prompt_style=p-tuning"], "p-tuning (tpmlp)"),
        ("gpt2", ["model.optim.lr=0.04"], "deep-prompt-tuning"),
        ("gpt2", ["model.optim={lr: 0.04}"], "deep-prompt-tuning"),
        ("gpt2", ["model.optim.lr=0.0002", "model.lora.rank=8"], "lora"),
        ("gpt2", ["model.lora=null"], "deep-prompt-tuning"),
        ("gpt2", ["model.task_templates.0.total_virtual_tokens=9"], "deep-prompt-tuning"),
    ],
)
def test_without_a_config_a_task_gets_an_adapter(tiny, tmp_path, capsys, name, overrides, method):
    rows = [{"text": row["text"], "label": row["label"]} for row in records(20)]
    data = write_rows(tmp_path / "kind.jsonl", rows)
    ptune("check", "--backbone", tiny(name), "--data", data, *overrides)
    assert f"method: {method}, " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("method", "stored", "exports"),
    [
        ("prompt", "prompt-tuning", "export as hf, peft"),
        ("prefix", "deep-prompt-tuning", "export as peft"),
        ("lora", "lora", "export as hf, peft"),
        ("prefix+lora", "deep-prompt-tuning + lora", "export to nothing"),
    ],
)
def test_method_chooses_what_trains_without_a_config(
    tiny, tmp_path, caplog, capsys, method, stored, exports
):
    rows = [{"text": row["text"], "label": row["label"]} for row in records(20)]
    flags = ["--data", write_rows(tmp_path / "kind.jsonl", rows), "--output", tmp_path / "run"]
    ptune("train", "--backbone", tiny("gpt2"), *flags, "--method", method, "trainer.max_steps=1")
    assert read_archive(tmp_path / "run").tasks[KIND_TASK["taskname"]].tuning.method == stored
    assert f"will run in ptune serve, and {exports}" in caplog.text
    ptune("check", "--backbone", tiny("gpt2"), *flags)
    assert f"method: {stored}, " in capsys.readouterr().out

    again = [f"model.restore_path={tmp_path / 'run'}", "model.new_tasks=[kind]"]
    if method == "prefix":  # as the same command did when that was the default
        ptune("check", "--backbone", tiny("gpt2"), *flags[:2], *again)
