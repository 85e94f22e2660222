"""Prompts to and from real PEFT, and out as tables."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

from megatron_ptune import load, train
from megatron_ptune.formats.storage.archive import read_archive
from tests.support.models import load_reference
from tests.support.processes import exit_status
from tests.support.runs import DEEP, contents, make_config, records, write_config

TEXTS = [row["text"] for row in records(3)]


def assert_same_tokens(archive, peer, inputs):
    """PEFT is given what transformers' tokenizer makes of the filled template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(peer.config.name_or_path)
    if peer.config.model_type == "llama":
        tokenizer.add_bos_token = True
    for ours, text in zip(load(archive).generate(TEXTS, tokens_to_generate=8), inputs, strict=True):
        given = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
        theirs = peer.generate(**given, max_new_tokens=8, do_sample=False)[0].tolist()
        assert (
            ours.tokens
            == theirs[1 if peer.config.is_encoder_decoder else given.input_ids.shape[1] :]
        )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {}),
        ("flan-t5", {"model.virtual_prompt_style": "p-tuning"}),
        ("llama2", {"model.data.bos_after_prompt": True}),
        ("llama2", DEEP),
    ],
)
def test_peft_generates_the_same_text_from_an_export(tiny, tmp_path, name, changes):
    archive = train(make_config(tmp_path, tiny(name), changes))
    assert exit_status("export", archive, "--format", "peft", "--output", tmp_path / "out") == 0
    peer = peft.PeftModel.from_pretrained(load_reference(tiny(name)), tmp_path / "out")
    assert_same_tokens(archive, peer, [f"Text: {text} Kind:" for text in TEXTS])
    usage = json.loads((tmp_path / "out/ptune.json").read_text())
    assert usage["stop_token_ids"] == [peer.config.eos_token_id]

    assert exit_status("import", tmp_path / "out", "--output", tmp_path / "back") == 0
    assert load(tmp_path / "back").generate(TEXTS) == load(archive).generate(TEXTS)


@pytest.mark.parametrize("name", ["gpt2", "llama2", "flan-t5"])
@pytest.mark.parametrize("kind", ["PromptTuning", "PromptEncoder", "PrefixTuning"])
def test_an_import_generates_the_same_text_as_peft(tiny, tmp_path, name, kind):
    torch.manual_seed(0)
    sizes = {"token_dim": 32} if (name, kind) == ("flan-t5", "PrefixTuning") else {}
    task = "SEQ_2_SEQ_LM" if name == "flan-t5" else "CAUSAL_LM"
    config = getattr(peft, f"{kind}Config")(task_type=task, num_virtual_tokens=5, **sizes)
    peer = peft.get_peft_model(load_reference(tiny(name)), config).eval()
    peer.save_pretrained(tmp_path / "adapter", safe_serialization=name != "gpt2")
    assert exit_status("import", tmp_path / "adapter", "--output", tmp_path / "ours") == 0
    assert_same_tokens(tmp_path / "ours", peer, TEXTS)

    again = tmp_path / "again"
    assert exit_status("export", tmp_path / "ours", "--format", "peft", "--output", again) == 0
    peer = peft.PeftModel.from_pretrained(load_reference(tiny(name)), again)
    assert_same_tokens(tmp_path / "ours", peer, TEXTS)


def test_the_npy_table_is_padded_and_has_its_lengths_beside_it(tuned, tmp_path):
    assert (
        exit_status("export", tuned("gpt2"), "--format", "npy", "--output", tmp_path / "t.npy") == 0
    )
    table, usage = np.load(tmp_path / "t.npy"), json.loads((tmp_path / "t.json").read_text())
    assert (table.shape, usage["lengths"]) == ((2, 5, 24), [4, 5])
    assert not table[0, 4].any()
    for vectors, task, length in zip(table, usage["tasks"], usage["lengths"], strict=True):
        stored = read_archive(tuned("gpt2")).tasks[task["taskname"]]
        assert (vectors[:length] == stored.prompt["embeddings"]).all()
        assert task["prompt_template"] == stored.spec.template.prompt_template


def test_several_tasks_go_to_nemo_and_back(tuned, tmp_path):
    path, rows = tmp_path / "out.nemo", records(4, ["kind", "echo"])
    assert exit_status("export", tuned("t5"), "--format", "nemo", "--output", path) == 0
    assert load(path).generate(rows) == load(tuned("t5")).generate(rows)


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("gpt2", "peft", "holds one task"),
        ("gpt2", "peft --task echo", "only at the very start"),
        ("llama2", "peft --task kind", "bos_after_prompt=true"),
        ("deep-t5", "peft --task kind", "reach only T5's decoder"),
        ("deep-t5", "npy", "it takes input vectors"),
        ("gpt2", "nemo --task kin", "Did you mean 'kind'"),
    ],
)
def test_what_a_format_cannot_express_is_refused(tuned, tmp_path, capsys, name, arguments, reason):
    output = tmp_path / "out"
    assert (
        exit_status("export", tuned(name), "--output", output, "--format", *arguments.split()) == 2
    )
    assert reason in capsys.readouterr().err
    assert not contents(tmp_path)


def test_check_lists_the_open_formats(tiny, tmp_path, capsys):
    assert (
        exit_status(
            "check", "--config", write_config(tmp_path, make_config(tmp_path, tiny("llama2")))
        )
        == 0
    )
    assert "Can be exported as: hf, nemo, npy\n  not as peft: PEFT puts" in capsys.readouterr().out
