import shutil
from typing import Literal

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from megatron_ptune import UserError, load, train
from megatron_ptune.api import TunedModel
from megatron_ptune.config.specs.task_spec import RowFormat
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.formats.storage.archive import read_archive, write_archive
from megatron_ptune.formats.storage.archive_editing import merge_archives
from megatron_ptune.inference.loading.untuned import open_untuned
from megatron_ptune.training.plan.job import read_job
from tests.support.runs import (
    ECHO_TASK,
    KIND_TASK,
    TPMLP,
    make_config,
    make_plan,
    make_train_step,
    read_metrics,
    records,
    vectors_of,
    write_rows,
)
from tests.support.short_config import write_yaml

FROM_KIND = ECHO_TASK | {"init_from_task": "kind"}


@pytest.fixture(scope="module")
def old(tiny, tmp_path_factory):
    """An archive with the task `kind`, p-tuned."""
    return train(make_config(tmp_path_factory.mktemp("old"), tiny("gpt2"), TPMLP))


@pytest.fixture
def restoring(old, tmp_path):
    def restoring(tasks=(ECHO_TASK,), changes=None, archive=old):
        changes = {"model.restore_path": str(archive), "model.language_model_path": None} | (
            changes or {}
        )
        return make_config(tmp_path / "new", "", changes, tasks)

    return restoring


def embeddings(archive, task):
    return torch.tensor(read_archive(archive).tasks[task].arrays["embeddings"])


@pytest.mark.parametrize("changes", [{}, TPMLP | {"model.p_tuning": {"encoder_type": "lstm"}}])
def test_a_new_task_leaves_the_old_prompt_and_its_encoder_as_they_were(old, restoring, changes):
    new = train(restoring(changes=changes))
    assert list(read_archive(new).tasks) == ["kind", "echo"]
    assert embeddings(new, "echo").shape[0] == 5
    before, after = (read_archive(path).tasks["kind"] for path in (old, new))
    assert after.arrays["embeddings"].tobytes() == before.arrays["embeddings"].tobytes()
    assert (after.spec, after.tuning) == (before.spec, before.tuning)
    assert after.encoder.weights.to_files() == before.encoder.weights.to_files()


def test_rows_of_an_existing_task_are_counted_and_left_out(restoring, capsys):
    config = restoring([KIND_TASK, ECHO_TASK])
    train(config)
    assert "Left out 6 rows of 'kind'" in capsys.readouterr().err
    assert set(read_metrics(config, "val_rows")) == {3}


def test_a_new_task_can_start_from_an_old_prompt_of_another_length(old, restoring):
    _, train_step = make_train_step(restoring([FROM_KIND]))
    assert torch.equal(
        vectors_of(train_step.table)["echo"], embeddings(old, "kind")[[0, 1, 2, 3, 0]]
    )


@pytest.mark.parametrize("changes", [{}, TPMLP], ids=["as a table", "with its encoder"])
def test_an_old_task_can_be_tuned_further(old, restoring, changes):
    _, train_step = make_train_step(restoring([KIND_TASK], changes | {"model.new_tasks": ["kind"]}))
    assert torch.equal(vectors_of(train_step.table)["kind"], embeddings(old, "kind"))


def test_a_rule_for_configs_does_not_refuse_a_stored_task_that_is_tuned_again(
    old, restoring, monkeypatch
):
    class StricterTask(TaskConfig):
        answer_field: Literal["answer"]

    monkeypatch.setattr(TaskConfig, "__pydantic_validator__", StricterTask.__pydantic_validator__)
    with pytest.raises(ValidationError):
        TaskConfig.model_validate(KIND_TASK)
    new = train(restoring([KIND_TASK], {"model.new_tasks": ["kind"], "model.task_templates": []}))
    before, after = (read_archive(path).tasks["kind"] for path in (old, new))
    assert after.spec.template == before.spec.template
    assert after.tuning.init_from_task == "kind"
    assert not torch.equal(embeddings(new, "kind"), embeddings(old, "kind"))


@pytest.mark.parametrize(
    ("tasks", "changes", "message"),
    [
        ([KIND_TASK], {}, "no new task"),
        (
            [KIND_TASK | {"total_virtual_tokens": 9}, ECHO_TASK],
            {},
            "tuned with virtual_token_splits",
        ),
        ([ECHO_TASK], {"model.existing_tasks": ["kin"]}, "no 'kin'. Did you mean 'kind'"),
        ([ECHO_TASK | {"init_from_task": "x"}], {}, "init_from_task of 'echo': .* no 'x'"),
        ([FROM_KIND], TPMLP | {"model.p_tuning": {"encoder_type": "mlp"}}, "cannot start from"),
        ([FROM_KIND], {"model.prompt_tuning.new_prompt_init_methods": "random"}, "must be task"),
        ([FROM_KIND], {"model.data.add_eos": False}, "add_eos: .* was tuned with True"),
    ],
)
def test_a_conflict_with_the_archive_is_named(restoring, tasks, changes, message):
    with pytest.raises(UserError, match=message):
        make_plan(restoring(tasks, changes))


def test_a_run_cannot_replace_the_archive_that_it_restores(old, restoring):
    with pytest.raises(UserError, match="in the run's own folder"):
        train(restoring(changes={"exp_manager.explicit_log_dir": str(old.parent)}), restart=True)


def test_a_moved_backbone_in_another_file_format_is_recognised(tiny, restoring, tmp_path):
    moved = shutil.copytree(tiny("gpt2"), tmp_path / "moved")
    weights = load_file(moved / "model.safetensors")
    (moved / "model.safetensors").unlink()
    bare = {key.removeprefix("transformer."): value for key, value in weights.items()}
    torch.save(bare, moved / "pytorch_model.bin")
    changes = {"model.language_model_path": str(moved), "trainer.precision": "bf16"}
    assert read_archive(train(restoring(changes=changes))).backbone.name == str(moved)


def test_one_changed_weight_is_noticed_unless_the_user_insists(tiny, restoring, tmp_path, capsys):
    other = shutil.copytree(tiny("gpt2"), tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["transformer.h.2.mlp.c_fc.weight"][3, 50] += 1e-6
    save_file(weights, other / "model.safetensors")
    config = restoring(changes={"model.language_model_path": str(other)})
    with pytest.raises(UserError, match=r"has other weights.*allow_other_backbone"):
        train(config)
    assert train(config, ["model.allow_other_backbone=true"]).is_file()
    assert "has other weights" in capsys.readouterr().err


def test_existing_tasks_keep_their_tokenizer_and_settings_of_inference(tiny, restoring, tmp_path):
    changes = {"model.tokenizer": str(tiny("llama2")), "model.inference.end_strings": ["!"]}
    kind = KIND_TASK | {"choices": "auto"}
    first = train(make_config(tmp_path / "first", tiny("gpt2"), changes, [kind]))
    config = restoring([kind | {"tokens_to_generate": 50}, ECHO_TASK], archive=first)
    config["exp_manager"]["checkpoint_callback_params"] = {"save_best_model": False}
    archive = train(config)
    stored = read_archive(archive)
    spec = stored.tasks["kind"].spec
    assert (spec.choices, spec.tokens_to_generate) == (("animal", "fruit", "tool"), 50)
    assert [task.spec.decoding.end_strings for task in stored.tasks.values()] == [("!",), ("!",)]
    paths = archive, archive.parent / "checkpoints" / "step_3"
    ours, saved = (
        load(path).generate("a plum", task="echo", compute_logprob=True) for path in paths
    )
    assert saved == ours


def test_an_existing_task_answers_as_it_did_beside_a_task_of_another_format(
    old, restoring, tmp_path
):
    changes = {
        "model.data": {"add_bos": True, "add_eos": False, "max_seq_length": 60},
        "model.inference": {"repetition_penalty": 5.0, "min_tokens_to_generate": 2},
    }
    new = train(restoring(changes=changes))
    kind, echo = (task.spec for task in read_archive(new).tasks.values())
    assert kind == read_archive(old).tasks["kind"].spec
    assert (kind.row_format.add_bos, kind.decoding.repetition_penalty) == (False, 1)
    assert echo.row_format == RowFormat(max_seq_length=60, add_bos=True, add_eos=False)
    assert echo.decoding.repetition_penalty == 5

    rows, before, after = records(3), load(old), load(new)
    options = {"tokens_to_generate": 6, "compute_logprob": True}
    answers = before.generate(rows, **options)
    assert after.generate(rows, **options) == answers
    assert after.generate(rows, **options, repetition_penalty=5.0) != answers
    path = write_rows(tmp_path / "rows.jsonl", rows)
    assert after.evaluate(path)["tasks"]["kind"] == before.evaluate(path)["tasks"]["kind"]


def test_an_old_task_can_start_afresh_and_has_a_baseline(tiny, tmp_path):
    old = train(make_config(tmp_path / "old", tiny("gpt2")))
    fresh = {"model.prompt_tuning.new_prompt_init_methods": "random"}
    again = {"model.restore_path": str(old), "model.new_tasks": ["kind"]}
    configs = [make_config(tmp_path, tiny("gpt2"), changes) for changes in (fresh, fresh | again)]
    assert torch.equal(
        *(vectors_of(make_train_step(config)[1].table)["kind"] for config in configs)
    )
    del configs[1]["model"]["task_templates"]
    assert TunedModel(open_untuned(configs[1], [])).tasks == ["kind"]


def test_new_tasks_default_to_the_last_run_and_after_a_merge_to_the_longest(tiny, tmp_path, capsys):
    def tune(name, changes):
        return train(
            make_config(tmp_path / name, tiny("gpt2"), changes, [KIND_TASK | {"taskname": name}])
        )

    def inherited(archive):
        changes = {"model.restore_path": str(archive)}
        task = make_plan(make_config(tmp_path, tiny("gpt2"), changes, [ECHO_TASK])).prompts.tasks[
            "echo"
        ]
        return task.row_format.max_seq_length, task.decoding.repetition_penalty

    first = tune("kind", {"model.data.max_seq_length": 60})
    settings = {"model.data.max_seq_length": 50, "model.inference.repetition_penalty": 2}
    second = tune("second", settings | {"model.restore_path": str(first)})
    said = capsys.readouterr().err
    for key in ("data.max_seq_length", "inference"):
        assert f"model.{key} is for the new tasks. 'kind' keeps its own." in said
    assert inherited(second) == (50, 2)

    merged = tmp_path / "merged.ptune"
    write_archive(merged, merge_archives([str(tune("third", settings)), str(first)]))
    assert inherited(merged) == (60, 2)


@pytest.fixture(scope="module")
def constrained(tiny, tmp_path_factory):
    options = {"repetition_penalty": 2, "regex": "[a-z]+"}
    changes = {"model.inference": options, "trainer.max_steps": 1}
    return train(make_config(tmp_path_factory.mktemp("constrained"), tiny("gpt2"), changes))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"tokens_to_generate": 3}, (2, "[a-z]+", None)),
        ({"repetition_penalty": 1}, (1, "[a-z]+", None)),
        ({"regex": None}, (2, None, None)),
        ({"json_schema": {}}, (2, None, "{}")),
    ],
)
def test_a_decoding_option_replaces_only_itself(restoring, constrained, tmp_path, given, expected):
    config = restoring(changes={"model.inference": given}, archive=constrained)
    for source in (config, write_yaml(tmp_path, read_job(config).config_for_ranks)):
        decoding = make_plan(source).prompts.tasks["echo"].decoding
        assert (decoding.repetition_penalty, decoding.regex, decoding.json_schema) == expected


def test_a_run_that_has_begun_keeps_the_decoding_options_left_open(restoring, constrained):
    config = restoring(archive=constrained)
    train(config, ["trainer.max_steps=1", "model.inference.regex=null"])
    archive = train(config, ["trainer.max_steps=2"])
    assert read_archive(archive).tasks["echo"].spec.decoding.regex is None
    afresh = make_plan(archive.parent / "config.yaml")
    assert afresh.prompts.tasks["echo"].decoding.regex is None


def test_a_special_token_that_the_archive_left_open_stays_open(tiny, restoring, tmp_path, capsys):
    old = train(make_config(tmp_path / "old", tiny("flan-t5")))
    plan = make_plan(restoring(changes={"model.data.decoder_starts_with_pad": True}, archive=old))
    assert plan.prompts.tasks["echo"].row_format.decoder_starts_with_pad is None
    assert "model.data.decoder_starts_with_pad has no effect" in capsys.readouterr().err


def test_an_existing_task_is_stored_with_the_files_that_are_given_for_it(restoring):
    plan = make_plan(restoring([KIND_TASK | {"train_ds": ["moved.jsonl"]}, ECHO_TASK]))
    assert plan.existing_tasks["kind"].tuning.train_ds == ("moved.jsonl",)


def test_a_repeated_template_keeps_what_it_omits(restoring, tiny, tmp_path):
    extras = {"former_name": "sort", "empty_answer": "none", "answer_pattern": r"(\w+)"}
    task = KIND_TASK | extras | {"train_ds": write_rows(tmp_path / "own.jsonl", records(3))}
    archive = train(make_config(tmp_path, tiny("gpt2"), {"trainer.max_steps": 1}, [task]))
    stored = read_archive(archive).tasks["kind"]
    kept = make_plan(restoring([KIND_TASK, ECHO_TASK], archive=archive)).existing_tasks["kind"]
    assert (kept.spec, kept.tuning) == (stored.spec, stored.tuning)
    changed = restoring([KIND_TASK | {"empty_answer": "-"}, ECHO_TASK], archive=archive)
    assert make_plan(changed).existing_tasks["kind"].spec.template.empty_answer == "-"
