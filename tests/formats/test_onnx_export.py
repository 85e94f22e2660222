import json

import numpy as np
import onnx
import onnxruntime
import pytest
import transformers

from megatron_ptune import load, train
from megatron_ptune.formats.converters.onnx import builder as onnx_builder
from tests.support import megatron
from tests.support.engines import exported, usage_in
from tests.support.models import READERS, edit_config
from tests.support.processes import exit_status
from tests.support.runs import DEEP, LORA, READING_TASKS, make_config

TEXTS = ["the old cat is here", "my dog", "a red car is not here now"]
FIELDS = ("text", "word", "words", "query", "document")
KIND = READING_TASKS[0]
FAST = {"model.optim.module_lr": 0.3, "model.data.validation_ds": []}


def graph_outputs(folder, texts, task=None, padding_side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=padding_side)
    template = usage_in(folder)["prompts"][task or "kind"]
    rows = [template.format(**dict.fromkeys(FIELDS, text)) for text in texts]
    inputs = tokenizer(rows, padding=True, return_tensors="np")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(None, dict(inputs))[-1], inputs


def assert_same_probabilities(archive, folder, **options):
    results = load(archive).generate([{"text": x, "word": x} for x in TEXTS], task="kind")
    labels = json.loads((folder / "labels.json").read_text())
    ours = np.array([[result.probabilities[label] for label in labels] for result in results])
    assert np.ptp(ours) > 0.05
    assert np.abs(graph_outputs(folder, TEXTS, **options)[0] - ours).max() < 1e-4


@pytest.mark.parametrize(
    "changes", [{}, DEEP, LORA | {"model.optim.lr": 0.05}], ids=["shallow", "deep", "lora"]
)
@pytest.mark.parametrize("name", [name for name in READERS if name != "modernbert"])
def test_onnx_runtime_matches_each_objective(tiny, tmp_path, name, changes):
    archive = train(make_config(tmp_path, tiny(name), FAST | changes, READING_TASKS))
    kind, tags, find = (
        exported(archive, tmp_path / x, "onnx", "--task", x) for x in ("kind", "tags", "find")
    )
    onnx.checker.check_model(kind / "model.onnx", full_check=True)
    assert_same_probabilities(archive, kind)
    assert_same_probabilities(archive, kind, padding_side="left")

    model = load(archive)
    for field, prompt in {"query": "find", "document": "find.document"}.items():
        ours = [x.embedding for x in model.generate([{field: x} for x in TEXTS], task="find")]
        assert np.abs(graph_outputs(find, TEXTS, prompt)[0] - ours).max() < 1e-4

    probabilities, inputs = graph_outputs(tags, TEXTS, "tags")
    labels = np.array(usage_in(tags)["labels"])
    for row, result in enumerate(model.generate([{"words": x} for x in TEXTS], task="tags")):
        words = inputs.word_ids(row)
        firsts = [words.index(word) for word in range(len(TEXTS[row].split()))]
        assert " ".join(labels[probabilities[row, firsts].argmax(1)]) == result.text
        for entity in result.entities:
            best = probabilities[row, firsts[entity["start_word"] : entity["end_word"]]].max(1)
            assert best.prod() == pytest.approx(entity["probability"], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "task", "changes"),
    [
        ("bert", {"prompt_template": "<|VIRTUAL_PROMPT_0|>{text} [SEP] {word}"}, {}),
        ("bert", {"prompt_template": "{text} [SEP] {word}"}, DEEP),
        ("bert", {"prompt_template": "[CLS] {text} [SEP] <|VIRTUAL_PROMPT_0|> {word} [SEP]"}, {}),
        ("roberta", {"prompt_template": "Is<|VIRTUAL_PROMPT_0|> {text} [SEP] {word}"}, {}),
        ("bert", {}, {"model.data.bos_after_prompt": True, "model.data.add_eos": False}),
        ("bert", {"objective": "multi-label-classification"}, {}),
        (megatron.BERT, {}, DEEP),
    ],
)
def test_pairs_inner_markers_and_other_options(tiny, tmp_path, name, task, changes):
    backbone = tiny(name) if name in READERS else megatron.unpacked(name, tmp_path)
    archive = train(make_config(tmp_path, backbone, FAST | changes, [KIND | task]))
    assert_same_probabilities(archive, exported(archive, tmp_path / "onnx", "onnx"))


@pytest.mark.parametrize(("kind", "changes"), [("nf4", {}), ("int8", DEEP)])
def test_the_graph_has_the_weights_that_it_was_tuned_through(tiny, tmp_path, kind, changes):
    changes = FAST | changes | {"model.quantization": kind}
    archive = train(make_config(tmp_path, tiny("bert"), changes, [KIND]))
    assert_same_probabilities(archive, exported(archive, tmp_path / "onnx", "onnx"))


@pytest.mark.parametrize("activation", ["gelu_new", "quick_gelu", "relu", "silu"])
def test_other_activations_with_weights_in_their_own_file(
    copy_of, tmp_path, monkeypatch, activation
):
    monkeypatch.setattr(onnx_builder, "_MAX_BYTES_INSIDE", 1000)
    edit_config(backbone := copy_of("bert"), hidden_act=activation)
    archive = train(make_config(tmp_path, backbone, FAST, [KIND]))
    folder = exported(archive, tmp_path / "onnx", "onnx")
    assert (folder / "model.onnx_data").exists()
    assert_same_probabilities(archive, folder)


def test_a_task_that_writes_is_refused(tuned, tmp_path, capsys):
    flags = ["--format", "onnx", "--task", "kind", "--output", tmp_path]
    assert exit_status("export", tuned("gpt2"), *flags) == 2
    assert "no place for generation" in capsys.readouterr().err
