"""Adapters beside PEFT's LoRA: the same loss and gradients, and the same text both ways."""

import json
from functools import partial

import peft
import pytest
import torch
import transformers

from benchmarks.peer import padded_batch
from megatron_ptune import UserError, load, train
from megatron_ptune.formats.converters.peft.folder import AdapterFolder
from megatron_ptune.formats.converters.peft.lora import read_lora
from megatron_ptune.formats.storage.archive import read_archive
from megatron_ptune.model.prompts.bundles import Bundle, BundledParts
from tests.support.chats import CONVERSATION_TEMPLATES, turns
from tests.support.engines import by_transformers, exported, input_ids
from tests.support.loras import imported_lora, peft_lora
from tests.support.models import MODELS, VARIANTS, load_reference, write_model
from tests.support.oracles import TOLERANCE
from tests.support.processes import exit_status, ptune
from tests.support.runs import (
    DEEP_LORA,
    LORA,
    gradients_of,
    make_config,
    make_train_step,
    records,
    relative_error,
)

TEXTS = [row["text"] for row in records(3)]
OPTIONS = {"tokens_to_generate": 6, "compute_logprob": True}


def assert_peft_writes_the_same(answers, peer, inputs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(peer.config.name_or_path)
    for ours, text in zip(answers, inputs, strict=True):
        ids = tokenizer(text).input_ids if isinstance(text, str) else text
        theirs = peer.generate(
            input_ids=torch.tensor([ids]),
            max_new_tokens=OPTIONS["tokens_to_generate"],
            return_dict_in_generate=True,
            output_scores=True,
        )
        tokens = theirs.sequences[0, -len(theirs.scores) :]
        logprobs = torch.cat(theirs.scores).log_softmax(1).gather(1, tokens[:, None])[:, 0]
        assert ours.tokens == tokens.tolist()
        assert relative_error(torch.tensor(ours.logprobs), logprobs) < TOLERANCE


@pytest.mark.parametrize("name", MODELS | VARIANTS)
def test_loss_and_gradients_equal_peft(tiny, tmp_path, name):
    plan, train_step = make_train_step(make_config(tmp_path, tiny(name), LORA))
    architecture, peer = plan.backbone.architecture, peft_lora(tiny(name), tmp_path / "values")
    rows = [x for x in plan.data.training.rows if len(x) != architecture.longrope_threshold]
    arrays = read_lora(AdapterFolder(tmp_path / "values"), architecture)
    assert architecture.experts or arrays.keys() == plan.prompts.arrays["kind"].keys()
    bundles = [Bundle("kind", (key,), plan.prompts.arrays["kind"][key]) for key in arrays]
    tensors = [torch.tensor(array[None], requires_grad=True) for array in arrays.values()]
    parts = BundledParts(["kind"], bundles, tensors)
    loss = train_step.runner.backward(rows, parts)

    peer.set_experts_implementation("eager")  # the others have no float64
    peer.double()
    losses = (row.num_targets * peer(**padded_batch([row])).loss for row in rows)
    expected = sum(losses) / sum(row.num_targets for row in rows)
    expected.backward()
    assert abs(loss / expected - 1) < TOLERANCE
    for parameter in peer.parameters():
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    peer.save_pretrained(tmp_path / "gradients")
    for key, gradient in read_lora(AdapterFolder(tmp_path / "gradients"), architecture).items():
        assert (
            relative_error(gradients_of(parts)["kind"][key], torch.tensor(gradient)) < TOLERANCE
        ), key


@pytest.mark.parametrize("name", ["gpt2", "llama3", "neox", "qwen3_5", "qwen3-moe", "flan-t5"])
def test_peft_and_transformers_write_our_text_from_exports(tuned, tiny, tmp_path, name):
    archive, inputs = tuned(f"lora-{name}"), [f"Text: {text} Kind:" for text in TEXTS]
    answers = load(archive).generate(TEXTS, task="kind", **OPTIONS)
    folder = exported(archive, tmp_path / "peft", "peft", "--task", "kind")
    peer = peft.PeftModel.from_pretrained(load_reference(tiny(name)), folder)
    assert_peft_writes_the_same(answers, peer, inputs)

    merged = exported(archive, tmp_path / "hf", "hf", "--task", "kind")
    assert_peft_writes_the_same(answers, load_reference(merged), inputs)
    assert by_transformers(merged, input_ids(merged, turns(TEXTS[0])))[:6] == answers[0].tokens

    ptune("import", folder, "--output", tmp_path / "back")
    assert load(tmp_path / "back").generate(TEXTS, **OPTIONS) == answers


def test_an_export_has_the_settings_that_vllm_and_sglang_read(tuned, tmp_path):
    folder = exported(tuned("lora-llama3"), tmp_path, "peft", "--task", "kind")
    settings = json.loads((folder / "adapter_config.json").read_text())
    modules = [f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")]
    expected = {"r": 3, "lora_alpha": 3, "bias": "none", "target_modules": modules}
    assert {key: settings[key] for key in expected} == expected


def test_hf_merges_an_adapter_beside_a_shallow_prompt(tiny, tmp_path):
    changes = {"model.lora": {"targets": "mlp"}, "model.optim.adapter_lr": 0.05}
    archive = train(make_config(tmp_path, tiny("gpt2"), changes))
    folder = exported(archive, tmp_path / "hf")
    inputs = [input_ids(folder, turns(text)) for text in TEXTS]
    answers = load(archive).generate(TEXTS, **OPTIONS)
    assert_peft_writes_the_same(answers, load_reference(folder), inputs)
    with pytest.raises(UserError, match="adapter changes the layers"):
        load(archive).prompt_embeds(TEXTS)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama3", {"target_modules": None, "lora_alpha": 7, "use_rslora": True}),
        ("llama3", {"rank_pattern": {"1.mlp.up_proj": 9}, "alpha_pattern": {"^.*2.*o_proj": 11}}),
        ("gpt2", {"target_modules": ["mlp.c_proj"], "layers_to_transform": [1, 2]}),
        ("flan-t5", {"target_modules": None}),
    ],
)
def test_an_import_writes_what_peft_does_and_exports_again(tiny, tmp_path, name, settings):
    archive, peer = imported_lora(tiny(name), tmp_path, "theirs", **settings)
    answers = load(archive).generate(TEXTS, **OPTIONS)
    assert_peft_writes_the_same(answers, peer, TEXTS)
    folder = exported(archive, tmp_path / "again", "peft")
    again = peft.PeftModel.from_pretrained(load_reference(tiny(name)), folder)
    assert_peft_writes_the_same(answers, again, TEXTS)


def test_an_import_on_a_chat_model_takes_conversations(chat_model, tmp_path):
    backbone = chat_model(CONVERSATION_TEMPLATES["tools"])
    archive, peer = imported_lora(backbone, tmp_path, "theirs")
    messages = turns("my dog", "a plum", "my cat")
    answers = load(archive).generate([{"messages": messages}], **OPTIONS)
    assert_peft_writes_the_same(answers, peer, [input_ids(backbone, messages)])

    template = "model.task_templates.0.prompt_template=Q: {input} {output}"
    ptune("import", tmp_path / "theirs", "--output", tmp_path / "plain", template)
    assert not read_archive(tmp_path / "plain").tasks["adapter"].spec.template.is_chat
    ptune(
        "import",
        tmp_path / "theirs",
        "--output",
        tmp_path / "turn",
        "model.task_templates.0.user={q}",
    )
    assert read_archive(tmp_path / "turn").tasks["adapter"].spec.template.user == "{q}"


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("llama2", {"use_dora": True}, "use_dora"),
        ("llama2", {"init_lora_weights": "pissa"}, "init_lora_weights: pissa"),
        ("llama2", {"lora_bias": True}, "lora_bias"),
        ("llama2", {"layer_replication": [(0, 2), (1, 3)]}, "layer_replication"),
        ("llama2", {"target_modules": ["q_proj", "lm_head"]}, "adapts lm_head"),
        ("llama2", {"target_modules": ["q_proj", "embed_tokens"]}, "lora_embedding_A"),
        ("qwen3_5-moe", {"target_modules": r".*shared_expert\.up_proj"}, "shared_expert"),
    ],
)
def test_what_an_archive_cannot_hold_is_refused_by_name(
    tiny, tmp_path, capsys, name, settings, named
):
    peft_lora(tiny(name), tmp_path / "theirs", **settings)
    assert exit_status("import", tmp_path / "theirs", "--output", tmp_path / "ours") == 2
    assert named in capsys.readouterr().err


def test_an_export_has_the_chat_template_that_came_with_the_adapter(chat_model, tmp_path):
    backbone, theirs = chat_model(CONVERSATION_TEMPLATES["tools"]), tmp_path / "theirs"
    peft_lora(backbone, theirs)
    own = "{% for x in messages %}{{ x.role }}: {{ x.content }}{{ eos_token }}{% endfor %}"
    own += "{% if add_generation_prompt %}assistant:{% endif %}"
    (theirs / "chat_template.jinja").write_text(own)
    ptune("import", theirs, "--output", tmp_path / "archive")
    ptune("export", tmp_path / "archive", "--format", "peft", "--output", tmp_path / "again")
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
    render = partial(tokenizer.apply_chat_template, turns("my dog"), tokenize=False)
    written = (tmp_path / "again/chat_template.jinja").read_text()
    assert render(chat_template=written) == render(chat_template=own) != render()

    template = "model.task_templates.0.prompt_template=Q: {input} {output}"
    ptune("import", theirs, "--output", tmp_path / "plain", template)
    ptune("export", tmp_path / "plain", "--format=peft", "--output", tmp_path / "again", "--force")
    assert not (tmp_path / "again/chat_template.jinja").exists()


def test_an_import_with_another_end_token_needs_its_own_tokenizer(chat_model, tmp_path, capsys):
    backbone, folder = chat_model(CONVERSATION_TEMPLATES["tools"]), tmp_path / "theirs"
    peft_lora(backbone, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
    tokenizer.save_pretrained(folder)
    ptune("import", folder, "--output", tmp_path / "same")
    tokenizer.eos_token = "<close>"
    tokenizer.save_pretrained(folder)
    assert exit_status("import", folder, "--output", tmp_path / "ours") == 2
    fix = f"model.tokenizer.type={folder}"
    assert fix in capsys.readouterr().err
    ptune("import", folder, "--output", tmp_path / "ours", fix)
    assert read_archive(tmp_path / "ours").tokenizer.special.eos == tokenizer.eos_token_id


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"r": 6}, "its rank is 6"), ({"target_modules": ["q_proj"]}, "disagree on")],
)
def test_settings_that_do_not_fit_the_tensors_are_refused(tiny, tmp_path, capsys, changes, reason):
    peft_lora(tiny("llama3"), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert exit_status("import", tmp_path, "--output", tmp_path / "ours") == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"head_dim": 10}, "has another size"), ({"num_hidden_layers": 5}, "disagree on")],
)
def test_an_import_on_another_backbone_is_refused(tiny, tmp_path, capsys, changes, reason):
    peft_lora(tiny("llama3"), tmp_path / "theirs")
    other = write_model(tmp_path / "other", "llama3", **changes)
    flags = ["--backbone", other, "--output", tmp_path / "ours"]
    assert exit_status("import", tmp_path / "theirs", *flags) == 2
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("hf", "Choose it alone, with --task"),
        ("npy --task kind", "no place for an adapter"),
        ("nemo --task kind", "no place for an adapter"),
    ],
)
def test_no_export_drops_an_adapter(tuned, tmp_path, capsys, arguments, reason):
    flags = ["--output", tmp_path / "out", "--format", *arguments.split()]
    assert exit_status("export", tuned("lora-gpt2"), *flags) == 2
    assert reason in capsys.readouterr().err


def test_peft_cannot_hold_a_prefix_and_an_adapter(tiny, tmp_path, capsys):
    archive = train(make_config(tmp_path, tiny("gpt2"), DEEP_LORA))
    assert exit_status("export", archive, "--format", "peft", "--output", tmp_path / "out") == 2
    assert "this task has both" in capsys.readouterr().err
