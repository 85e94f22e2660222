"""An entry's name covers all that decides its tokens, and nothing else."""

import gzip
import json
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from megatron_ptune import UserError
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.loading import load_examples
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.token_cache import TOKENIZING_MODULES, TokenCache
from megatron_ptune.tasks.objective import row_encoder_for
from megatron_ptune.utils.cache import source_digest
from tests.support.chats import CONVERSATION_TEMPLATES, turns
from tests.support.runs import (
    CHAT_TASK,
    DEEP,
    ECHO_TASK,
    KIND_TASK,
    READING_TASKS,
    make_config,
    make_plan,
    records,
    write_rows,
)
from tests.support.speech import tone

REWORDED_ECHO = ECHO_TASK | {"prompt_template": "Now " + ECHO_TASK["prompt_template"]}

CANNOT_CHANGE_TOKENS = {
    "data.boundary_tokens": "the ids that it gives are in the key",
    "data.examples": "it only reads entries",
    "data.file_sources": "it names files, whose content is in the key",
    "data.hub_datasets": "it names files, whose content is in the key",
    "utils.hub": "it tells the hub's names from paths",
    "data.loading": "it only opens entries, and reports on them",
    "tasks.objective": "it picks the encoder, whose code is in the key",
    "parallel.environment": "it counts the cores",
    "config.specs.architecture": "it shows only in the boundary ids and limits, in the key",
    "config.specs.task_spec": "it holds values, and those that an encoder reads are in the key",
    "data.replies.reply_probes": "it only reads what a model writes",
    "data.speech": "it picks the finder, whose signature an entry holds",
    "data.tokenization.jinja_client": "it passes texts on as they are",
    "utils.atomic": "it writes bytes as they are",
    "utils.cache": "it makes keys, locks and checksums",
    "utils.errors": "it words the messages about bad rows",
    "utils.logs": "it shows messages",
    "utils.nested": "it lists the fields for a message",
    "utils.permissions": "it sets the modes of files",
    "utils.registry": "it looks the objective up",
}


@pytest.fixture
def count_entries(tiny, tmp_path):
    """Plans a run on one file of `kind` rows, and says how many entries there are after it."""

    def count_entries(changes=None, tasks=(KIND_TASK,), name="gpt2"):
        data = {"index_mapping_dir": str(tmp_path / "cache"), "validation_ds": []}
        config = make_config(tmp_path, tiny(name), {"model.data": data, **(changes or {})}, tasks)
        write_rows(tmp_path / "train.jsonl", records(11, [tasks[0]["taskname"]]))
        make_plan(config)
        return len(list((tmp_path / "cache").glob("*.tokens")))

    return count_entries


@contextmanager
def edited(module):
    """Its file reads as if a line had been added."""
    source, read_bytes = Path(find_spec(f"megatron_ptune.{module}").origin), Path.read_bytes

    def with_a_comment(path):
        return read_bytes(path) + (b"# an edit\n" if path == source else b"")

    source_digest.cache_clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "read_bytes", with_a_comment)
            yield
    finally:
        source_digest.cache_clear()


def test_an_edit_to_other_code_reuses_the_entry(count_entries):
    assert count_entries() == 1
    for module in ("training.trainer", "training.plan.planner", "tasks.objectives.retrieval"):
        with edited(module):
            assert count_entries() == 1, module


def test_an_edit_to_the_code_that_tokenises_makes_a_new_entry(count_entries):
    assert count_entries() == 1
    for count, module in enumerate([*TOKENIZING_MODULES, "data.row_encoder"], 2):
        with edited(module):
            assert count_entries() == count, module


def test_an_edit_to_an_objectives_encoder_or_its_bases_makes_a_new_entry(count_entries):
    tags = {"tasks": [READING_TASKS[1]], "name": "bert"}
    assert count_entries(**tags) == 1
    modules = ("tasks.objectives.token_classification", "data.encoder_rows", "data.row_encoder")
    for count, module in enumerate(modules, 2):
        with edited(module):
            assert count_entries(**tags) == count, module


@pytest.mark.parametrize(
    ("changes", "task_changes"),
    [
        ({}, {"choices": ["animal", "fruit", "tool"]}),
        ({}, {"validation_metric": "macro_f1", "tokens_to_generate": 2}),
        ({"model.optim": {"name": "adafactor", "lr": 0.1}, "model.seed": 5}, {}),
        ({"model.virtual_prompt_style": "p-tuning", "model.inference.top_k": 3}, {}),
    ],
    ids=["choices", "metric", "optimizer", "encoder"],
)
def test_a_setting_that_changes_no_token_reuses_the_entry(count_entries, changes, task_changes):
    assert count_entries() == 1
    assert count_entries(changes, [KIND_TASK | task_changes]) == 1


def test_the_template_of_a_task_that_is_not_trained_is_not_in_the_key(count_entries):
    for echo in (ECHO_TASK, REWORDED_ECHO):
        assert count_entries({"model.new_tasks": ["kind"]}, [KIND_TASK, echo]) == 1


def test_adding_a_task_reuses_the_entries_of_the_others(count_entries, tmp_path):
    assert count_entries() == 1
    assert count_entries({"model.new_tasks": ["kind"]}, [KIND_TASK, ECHO_TASK]) == 1

    kind = KIND_TASK | {"train_ds": str(tmp_path / "train.jsonl")}
    echo = ECHO_TASK | {"train_ds": write_rows(tmp_path / "echo.jsonl", records(3, ["echo"]))}
    assert count_entries({"model.data.train_ds": []}, [kind]) == 2
    assert count_entries({"model.data.train_ds": []}, [kind, echo]) == 3


def test_rows_left_out_for_a_task_are_bad_once_it_has_no_template(tiny, tmp_path):
    changes = {"model.new_tasks": ["kind"], "model.data.validation_ds": []}
    both = make_config(tmp_path, tiny("gpt2"), changes, [KIND_TASK, ECHO_TASK])
    alone = make_config(tmp_path, tiny("gpt2"), changes, [KIND_TASK])
    write_rows(tmp_path / "train.jsonl", records(10, ["kind", "echo"]))
    assert len(make_plan(both).data.training) == 5
    with pytest.raises(UserError, match="the task 'echo' has no template"):
        make_plan(alone)


def test_a_tasks_own_file_is_not_tokenised_again_for_another_task(count_entries, tmp_path):
    kind = KIND_TASK | {"train_ds": str(tmp_path / "train.jsonl")}
    echo_rows = {"train_ds": write_rows(tmp_path / "echo.jsonl", records(3, ["echo"]))}
    for count, echo in enumerate([ECHO_TASK, REWORDED_ECHO], 2):
        assert count_entries({"model.data.train_ds": []}, [kind, echo | echo_rows]) == count


def test_two_encoders_in_one_module_differ(tiny, tmp_path):
    class First(RowEncoder):
        pass

    class Second(RowEncoder):
        pass

    plan = make_plan(make_config(tmp_path, tiny("gpt2")))
    arguments = plan.prompts.tasks["kind"], plan.tokenizer, plan.backbone.architecture
    assert First(*arguments).signature != Second(*arguments).signature


@pytest.mark.parametrize(
    ("changes", "task_changes"),
    [
        ({}, {"prompt_template": "<|VIRTUAL_PROMPT_0|>Words: {text} Kind: {label}"}),
        ({}, {"answer_only_loss": False}),
        ({}, {"truncate_field": "text"}),
        ({"model.data.add_bos": True}, {}),
        ({"model.data.add_eos": False}, {}),
        ({"model.data.bos_after_prompt": True}, {}),
        ({"model.data.max_seq_length": 80}, {}),
        (DEEP, {}),
    ],
    ids=["text", "loss", "truncation", "bos", "eos", "bos-place", "length", "depth"],
)
def test_a_setting_that_decides_tokens_makes_a_new_entry(count_entries, changes, task_changes):
    assert count_entries() == 1
    assert count_entries(changes, [KIND_TASK | task_changes]) == 2


def test_another_tokenizer_with_the_same_special_tokens_makes_a_new_entry(
    count_entries, tiny, tmp_path
):
    merges = (tiny("gpt2") / "merges.txt").read_text().splitlines(keepends=True)
    files = {"vocab_file": str(tiny("gpt2") / "vocab.json"), "merge_file": str(tmp_path / "merges")}
    for count, kept in enumerate([merges, merges[:-1]], 1):
        (tmp_path / "merges").write_text("".join(kept))
        assert count_entries({"model.tokenizer": files}) == count


def test_another_document_template_makes_a_new_entry(count_entries):
    for count, text in enumerate(["{document}", "Text: {document}"], 1):
        task = READING_TASKS[2] | {"document_template": text}
        assert count_entries(tasks=[task], name="bert") == count


@contextmanager
def tracing_modules():
    """The modules of the package that run, including those of a dataclass's generated methods."""
    modules, earlier = set(), sys.getprofile()

    def note(frame, event, _):
        package, _, module = frame.f_globals.get("__name__", "").partition(".")
        if event == "call" and package == "megatron_ptune":
            modules.add(module)

    sys.setprofile(note)
    try:
        yield modules
    finally:
        sys.setprofile(earlier)


def write_every_kind_of_file(folder):
    rows = records(3)
    (folder / "clip.wav").write_bytes(tone(300))
    spoken = rows[0] | {"text": "clip.wav", "text_type": "SPEECH"}
    write_rows(folder / "rows.jsonl", [*rows, spoken, {"txet": "a bad row"}])
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "rows.csv").write_bytes(
        "Title\ntext,label\nMy café order is late,tool\n".encode("cp1252")
    )
    (folder / "rows.tsv.gz").write_bytes(gzip.compress(b"text\tlabel\na saw\ttool\n"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    pandas.DataFrame(rows).to_excel(folder / "rows.xlsx")


def test_all_the_code_that_runs_to_tokenise_is_in_the_key(tiny, chat_model, tmp_path):
    chat = CHAT_TASK | {"chat_format": "{before_system}Q: {user.strip} A: {answer}"}
    cases = [("gpt2", KIND_TASK, "rows.*"), ("t5", KIND_TASK, "rows.*")]
    pairs = KIND_TASK | {"objective": "preference", "rejected_field": "word"}
    cases += [("gpt2", task, "train.jsonl") for task in (chat, pairs)]
    cases += [("bert", task, "train.jsonl") for task in READING_TASKS]
    write_every_kind_of_file(tmp_path)
    write_rows(tmp_path / "chats.jsonl", [{"text": turns("a", "b", "c", "d", system="s")}])
    cases += [("chat", {"taskname": "kind", "messages_field": "text"}, "chats.jsonl")]
    chatting = chat_model(CONVERSATION_TEMPLATES["system-in-last-question"])
    outside_signatures = {"data.tokenization.jinja_worker"}  # it runs in a process of its own
    for name, task, pattern in cases:
        config = make_config(tmp_path, chatting if name == "chat" else tiny(name), tasks=[task])
        if name == "chat":
            config["model"]["data"] = {"train_ds": str(tmp_path / pattern)}
        plan = make_plan(config)
        (spec,) = plan.prompts.tasks.values()
        sources, cache = [FileSource(str(tmp_path / pattern))], TokenCache(tmp_path / "cache")
        with tracing_modules() as modules:
            encoder = row_encoder_for(spec, plan.tokenizer, plan.backbone.architecture)
            load_examples(sources, {spec.name: encoder}, [spec.name], cache, skip_bad_rows=True)
        for module in modules:
            if source_digest(f"megatron_ptune.{module}") not in encoder.signature:
                outside_signatures.add(module)
    assert outside_signatures == {*TOKENIZING_MODULES, *CANNOT_CHANGE_TOKENS}
