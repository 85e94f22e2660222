"""A folder of sentence-transformers' is embedded as it says, beside transformers' own states."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

from megatron_ptune import UserError, load, train
from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.inference.loading.model_loading import load_predictor
from megatron_ptune.inference.loading.model_plan import open_bare
from megatron_ptune.inference.predict.predictor import answer_in_order
from megatron_ptune.server.api_errors import ApiError
from megatron_ptune.server.catalog import Catalog
from megatron_ptune.server.openai_requests import EmbeddingBody
from megatron_ptune.server.request_mapping import embedding_requests
from tests.support.engines import exported, usage_in
from tests.support.runs import DEEP, make_config, make_plan, records, write_rows

TEXTS = ["the old otter is here", "my saw", "is that the saw " * 9]
FIND = {"taskname": "find", "objective": "retrieval", "total_virtual_tokens": 2}
PROMPTS = {"prompts": {"query": "is {it}: ", "document": "", "passage": "the "}}
POOLED = {
    "cls_token": lambda x: x[0],
    "max_tokens": lambda x: x.max(0).values,
    "mean_tokens": lambda x: x.sum(0) / len(x),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / np.sqrt(len(x)),
    "weightedmean_tokens": lambda x: (
        sum(n * y for n, y in enumerate(x, 1)) / sum(range(len(x) + 1))
    ),
    "lasttoken": lambda x: x[-1],
}


def write_modules(folder, flags=("cls_token",), after=(), files=None):
    """Returns a function that does what the modules `after` the pooling do."""
    width = len(flags) * json.loads((folder / "config.json").read_text())["hidden_size"]
    kinds, layers = ["Transformer", "Pooling", *after], []
    paths = ["", *(f"{n}_{kind}" for n, kind in enumerate(kinds) if n)]
    contents = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in zip(paths, kinds, strict=True)
        ],
        "1_Pooling/config.json": {f"pooling_mode_{x}": x in flags for x in POOLED},
        "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": False},
    }
    torch.manual_seed(0)
    for path, kind in zip(paths[1:], kinds[1:], strict=True):
        (folder / path).mkdir()
        if kind == "Normalize":
            layers.append(lambda x: x / x.norm())
        elif kind == "Dense":
            linear, activation = torch.nn.Linear(width, 12), "GELU" if layers else "Tanh"
            save_file(linear.state_dict(prefix="linear."), folder / path / "model.safetensors")
            function = f"torch.nn.modules.activation.{activation}"
            contents[f"{path}/config.json"] = {"bias": True, "activation_function": function}
            layers, width = [*layers, linear, getattr(torch.nn, activation)()], 12
    for name, content in (contents | (files or {})).items():
        (folder / name).write_text(json.dumps(content))
    return layers


def reference(folder, text, flags, layers):
    given = AutoTokenizer.from_pretrained(folder)(
        text, truncation=True, max_length=24, return_tensors="pt"
    )
    states = AutoModel.from_pretrained(folder)(**given).last_hidden_state[0]
    vector = torch.cat([POOLED[flag](states) for flag in flags])
    for layer in layers:
        vector = layer(vector)
    return vector.tolist()


def served(folder, kind="query", once_started=lambda: None):
    """The server's way from a body to the engine, without HTTP."""
    plan = open_bare([f"model.language_model_path={folder}", "trainer.precision=32"])
    predictor, loaded = load_predictor(plan)
    catalog = Catalog(plan, loaded, lambda x: predictor.add_task(x.spec, x.prompt))
    once_started()
    body = EmbeddingBody(model=folder.name, input=TEXTS, input_type=kind)
    requests = embedding_requests(catalog.find_for_rows(folder.name), body)
    return list(answer_in_order(predictor.new_engine(EngineLimits()), requests))


def embeddings(archive, field="query"):
    results = load(archive).generate([{field: x} for x in TEXTS[:2]], task="find")
    return np.array([x.embedding for x in results])


@pytest.mark.parametrize(
    ("flags", "after"),
    [
        (["cls_token"], ["Normalize"]),
        (list(POOLED), []),
        (["lasttoken"], ["Dense", "Normalize", "Dense"]),
    ],
    ids=["cls", "every-mode", "dense"],
)
def test_a_bare_encoder_is_served_as_its_folder_says(copy_of, flags, after):
    folder = copy_of("bert")
    layers = write_modules(folder, flags, after, {"config_sentence_transformers.json": PROMPTS})
    for kind, prompt in {"query": "is {it}: ", "document": "the "}.items():
        results = served(folder, kind)
        for text, result in zip(TEXTS, results, strict=True):
            expected = reference(folder, prompt + text, flags, layers)
            assert result.embedding == pytest.approx(expected, abs=1e-4)
        assert results[-1].truncated


@pytest.mark.parametrize(
    ("after", "files", "words"),
    [
        (["LayerNorm"], {}, "has LayerNorm in place of Dense or Normalize"),
        ([], {"1_Pooling/config.json": {"pooling_mode": "median"}}, "pools by median"),
        ([], {"modules.json": {}}, "modules.json has the content"),
        ([], {"config_sentence_transformers.json": {"truncate_dim": 8}}, "truncate_dim 8"),
        (["Dense"], {"2_Dense/config.json": {"use_residual": True}}, "use_residual"),
        (["Dense"], {"2_Dense/config.json": {"activation_function": "os.system"}}, "os.system"),
        (["Dense"], {"2_Dense/model.safetensors": 0}, "cannot be read"),
        (
            [],
            {
                "1_Pooling/config.json": {"include_prompt": False},
                "config_sentence_transformers.json": PROMPTS,
            },
            "include_prompt",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(copy_of, after, files, words):
    write_modules(folder := copy_of("bert"), after=after, files=files)
    with pytest.raises(ApiError, match=words) as refused:
        served(folder)
    assert str(folder.parent) not in str(refused.value)


def test_a_running_server_needs_its_dense_files_no_more(copy_of):
    layers = write_modules(folder := copy_of("bert"), after=["Dense"])
    first, *_ = served(folder, once_started=lambda: shutil.rmtree(folder / "2_Dense"))
    expected = reference(folder, TEXTS[0], ["cls_token"], layers)
    assert first.embedding == pytest.approx(expected, abs=1e-4)


def test_a_task_that_names_its_pooling_takes_nothing_from_the_folder(copy_of, tmp_path):
    write_modules(folder := copy_of("bert"), after=["LayerNorm"])
    with pytest.raises(UserError, match="pooling: mean"):
        make_plan(make_config(tmp_path, folder, tasks=[FIND]))
    plan = make_plan(make_config(tmp_path, folder, tasks=[FIND | {"pooling": "mean"}]))
    assert plan.prompts.tasks["find"].row_format.max_seq_length == 96


def test_a_template_with_words_gets_no_second_prompt(copy_of, tmp_path):
    write_modules(folder := copy_of("bert"), files={"config_sentence_transformers.json": PROMPTS})
    task = FIND | {"document_template": "<|VIRTUAL_PROMPT_0|>the {document}"}
    spec = make_plan(make_config(tmp_path, folder, tasks=[task])).prompts.tasks["find"]
    assert (spec.options["query_prompt"], spec.options["document_prompt"]) == ("is {it}: ", None)
    assert spec.row_format.max_seq_length == 24 + 2


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, DEEP], ids=["shallow", "deep"])
def test_a_tuned_task_and_its_onnx_graph_embed_as_the_folder_says(copy_of, tmp_path, changes):
    import onnxruntime

    folder, files = copy_of("bert"), {"config_sentence_transformers.json": PROMPTS}
    write_modules(folder, list(POOLED), ["Dense", "Normalize", "Dense"], files)
    config = make_config(tmp_path, folder, changes, [FIND])
    graph = exported(archive := train(config), tmp_path / "onnx", "onnx")
    tokenizer = AutoTokenizer.from_pretrained(graph, padding_side="left")
    session = onnxruntime.InferenceSession(graph / "model.onnx")
    for field, name in {"query": "find", "document": "find.document"}.items():
        rows = [usage_in(graph)["prompts"][name].format(**{field: x}) for x in TEXTS[:2]]
        (theirs,) = session.run(None, dict(tokenizer(rows, padding=True, return_tensors="np")))
        assert theirs.shape == (2, 12)
        assert np.abs(theirs - embeddings(archive, field)).max() < 1e-4


@pytest.mark.parametrize("is_said_first", [False, True])
def test_a_stored_task_keeps_what_it_did(copy_of, tmp_path, is_said_first):
    """It is loaded, resumed and restored after the folder has come to say something else."""
    folder, files = copy_of("bert"), {"config_sentence_transformers.json": PROMPTS}
    if is_said_first:
        write_modules(folder, files=files)
    config = make_config(tmp_path / "first", folder, tasks=[FIND])
    before = embeddings(archive := train(config))
    if is_said_first:
        (folder / "modules.json").unlink()
    else:
        write_modules(folder, files=files)
    assert np.array_equal(embeddings(archive), before)

    changes, tasks = {"model.restore_path": str(archive)}, [FIND, FIND | {"taskname": "new"}]
    more = make_config(tmp_path / "more", folder, changes, tasks)
    rows = [row | {"taskname": "new"} for row in records(6, ["find"])]
    more["model"]["data"] = {"train_ds": [write_rows(tmp_path / "new.jsonl", rows)]}
    assert np.array_equal(embeddings(train(more)), before)

    config["trainer"]["max_steps"] = 4
    options = load(train(config))._plan.tasks["find"].options
    assert options["pooling"] == ("cls" if is_said_first else None)


def test_a_template_that_is_not_trained_does_not_change_the_length(copy_of, tmp_path):
    write_modules(folder := copy_of("bert"))
    config = make_config(tmp_path, folder, {"model.new_tasks": ["find"]}, [FIND])
    config["model"]["task_templates"].append(
        FIND | {"taskname": "spare", "total_virtual_tokens": 9}
    )
    for _ in ("fresh", "resumed"):
        assert load(train(config))._plan.tasks["find"].row_format.max_seq_length == 24 + 2
