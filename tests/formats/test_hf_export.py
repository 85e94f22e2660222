import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_ptune import load, train
from megatron_ptune.data.records import Record
from megatron_ptune.formats.converters.hf import safetensors_stream
from megatron_ptune.inference.loading.model_plan import open_tuned
from megatron_ptune.tasks.objective import row_encoder_for
from tests.support import megatron, nemo
from tests.support.call_templates import UNREADABLE, template_of
from tests.support.caller import LOOP, TOOLS
from tests.support.chats import CONVERSATION_TEMPLATES, turns, write_chat_model
from tests.support.engines import (
    NEW_TOKENS,
    by_ctranslate2,
    by_transformers,
    exported,
    input_ids,
    usage_in,
)
from tests.support.models import (
    MODELS,
    VARIANTS,
    VOCAB_SIZE,
    edit_config,
    edit_weights,
    hold_tables,
    load_reference,
    write_model,
)
from tests.support.processes import exit_status, ptune
from tests.support.runs import (
    CHAT_TASK,
    ECHO_TASK,
    KIND_TASK,
    contents,
    make_config,
    records,
    write_rows,
)

TEXT = "the old cat is here"
ANY_ANSWER = {"model.data.allow_unknown_answers": True, "trainer.max_steps": 1}


def our_tokens(archive, task, row):
    options = {"tokens_to_generate": NEW_TOKENS}
    return load(archive).generate([row], task=task, **options)[0].tokens


def our_input(archive, folder, task, row):
    """In the export's ids."""
    plan = open_tuned(archive, [])
    encoder = row_encoder_for(plan.tasks[task], plan.tokenizer, plan.backbone.architecture)
    given = encoder.encode_input(Record("", row))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    virtual = tokenizer.convert_tokens_to_ids(usage_in(folder)["virtual_tokens"][task])
    ids = given.decoder_ids if given.encoder_ids is None else given.encoder_ids
    return [id_ if id_ >= 0 else virtual[~id_] for id_ in ids.tolist()]


def assert_writes_our_tokens(archive, folder, engine=by_transformers, tasks=("kind", "echo")):
    for task in tasks:
        ids = input_ids(folder, turns(TEXT), task=task)
        assert ids == our_input(archive, folder, task, {"text": TEXT})
        assert engine(folder, ids) == our_tokens(archive, task, {"text": TEXT})


@pytest.mark.parametrize("name", MODELS | VARIANTS)
def test_transformers_writes_our_tokens(tuned, tmp_path, name):
    assert_writes_our_tokens(tuned(name), exported(tuned(name), tmp_path / "hf"))


@pytest.mark.external
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_ctranslate2_writes_our_tokens(tuned, tmp_path, name):
    assert_writes_our_tokens(tuned(name), exported(tuned(name), tmp_path / "hf"), by_ctranslate2)


@pytest.mark.parametrize("name", ["gpt2", "llama3", "qwen2", "t5", "flan-t5"])
def test_virtual_tokens_are_never_written_and_change_no_other_logit(tiny, tuned, tmp_path, name):
    model = load_reference(exported(tuned(name), tmp_path / "hf"))
    ids = torch.randint(3, VOCAB_SIZE, (4, 20), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if "t5" in name else {})
    logits, before = model(**inputs).logits, load_reference(tiny(name))(**inputs).logits
    assert torch.allclose(logits[..., :VOCAB_SIZE], before, atol=1e-5)
    assert (logits[..., VOCAB_SIZE:] <= before.mean(-1, keepdim=True) + 1e-5).all()
    sampled = model.generate(
        ids,
        do_sample=True,
        top_k=0,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
    )
    assert sampled.scores[0][:, VOCAB_SIZE:].isneginf().all()


@pytest.mark.parametrize("name", ["gpt2", "llama2", "t5"])
def test_the_prompt_text_gives_our_tokens_with_any_fields(tiny, tmp_path, name):
    template = (
        "Q: {text} <|VIRTUAL_PROMPT_0|> {word}{? ({hint})?} {{a}} <|VIRTUAL_PROMPT_1|> {label}"
    )
    task = ECHO_TASK | {"prompt_template": template, "answer_field": "label"}
    archive = train(make_config(tmp_path, tiny(name), ANY_ANSWER, [task]))
    folder = exported(archive, tmp_path / "hf")
    for row in ({"text": TEXT, "word": "dog"}, {"text": "a", "word": "dog", "hint": "red"}):
        assert input_ids(folder, turns(""), fields=row) == our_input(archive, folder, "echo", row)
    with pytest.raises(Exception, match="needs chat_template_kwargs with fields"):
        input_ids(folder, turns(TEXT))
    assert "{text}" in usage_in(folder)["prompts"]["echo"]


def test_after_a_layer_norm_they_have_no_probability_at_all(copy_of, tmp_path):
    edit_weights(backbone := copy_of("gpt2"), {"transformer.ln_f.bias": torch.full([24], 0.1)})
    folder = exported(train(make_config(tmp_path, backbone, ANY_ANSWER)), tmp_path / "hf")
    logits = load_reference(folder)(torch.arange(VOCAB_SIZE - 60, VOCAB_SIZE + 4)[None]).logits
    assert logits.softmax(-1)[..., VOCAB_SIZE:].max() == 0


def test_a_marker_whose_place_depends_on_the_text_is_noticed(tuned, tmp_path, capsys):
    exported(tuned("gpt2"), tmp_path / "hf")
    notices = capsys.readouterr().err
    assert "'echo' has a marker right beside a field" in notices
    assert "'kind' has" not in notices


def test_a_template_that_no_text_can_give_says_so(tiny, tmp_path, capsys):
    task = KIND_TASK | {"prompt_template": "{text}<|VIRTUAL_PROMPT_0|>: {label}"}
    folder = exported(train(make_config(tmp_path, tiny("t5"), ANY_ANSWER, [task])), tmp_path / "hf")
    assert "No text gives the tokens" in capsys.readouterr().err
    with pytest.raises(Exception, match="Send token ids"):
        input_ids(folder, turns(TEXT))


@pytest.mark.parametrize("kind", ["conversation", "turn"])
@pytest.mark.parametrize("template", CONVERSATION_TEMPLATES)
def test_a_chat_gets_our_tokens(chat_model, tmp_path, template, kind):
    task = CHAT_TASK | {"user": "Is {text}?", "system": "Be brief."}
    row, messages = {"text": TEXT}, turns(TEXT)
    if kind == "conversation":
        task = {key: task[key] for key in ("taskname", "system", "total_virtual_tokens")}
        task |= {"messages_field": "messages", "chat_template_kwargs": {"enable_thinking": False}}
        row = {"messages": (messages := turns("a", "b", TEXT))}
    changes = ANY_ANSWER | {"model.data.validation_ds": []}
    config = make_config(tmp_path, chat_model(CONVERSATION_TEMPLATES[template]), changes, [task])
    rows = [x | {"messages": turns(x["word"], x["label"])} for x in records(4)]
    write_rows(tmp_path / "train.jsonl", rows)
    folder = exported(archive := train(config), tmp_path / "hf")
    assert input_ids(folder, messages) == our_input(archive, folder, "kind", row)
    assert "strftime" not in (folder / "chat_template.jinja").read_text()
    as_parts = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
    instructed = [{"role": "developer", "content": "Be brief."}, *as_parts]
    assert input_ids(folder, instructed) == input_ids(folder, messages)
    if kind == "turn":
        assert input_ids(folder, turns(TEXT, system="Be brief.\n")) == input_ids(folder, messages)
        with pytest.raises(Exception, match="reads one user message"):
            input_ids(folder, turns(TEXT, system="Be long."))


@pytest.mark.parametrize(
    ("calls", "key"), [(None, {}), (UNREADABLE, {"chat_template": "built-in-tools"})]
)
def test_built_in_tools_get_our_tokens(tiny, tmp_path, calls, key):
    backbone = write_chat_model(tiny("llama3"), tmp_path / "backbone", template_of(calls))
    edit_config(backbone, max_position_embeddings=4000)
    task = {"taskname": "kind", "messages_field": "messages", "total_virtual_tokens": 2} | key
    changes = ANY_ANSWER | {"model.data.validation_ds": [], "model.data.max_seq_length": 4000}
    config = make_config(tmp_path, backbone, changes, [task])
    write_rows(tmp_path / "train.jsonl", [{"messages": LOOP, "tools": TOOLS}] * 4)
    folder = exported(archive := train(config), tmp_path / "hf")
    ids = input_ids(folder, LOOP[:-1], tools=TOOLS)
    assert ids == our_input(archive, folder, "kind", {"messages": LOOP[:-1], "tools": TOOLS})
    text = transformers.AutoTokenizer.from_pretrained(folder).decode(ids)
    assert '<tool_call>\n{"name": "tide", "arguments": {"port": "Looe"}}\n</tool_call>' in text
    assert "<tool_response>\nsix\n</tool_response>" in text
    assert text.count('"parameters"') == 1


@pytest.mark.parametrize("name", [megatron.LLAMA, megatron.GPT, "gpt_tp2"])
def test_a_megatron_decoder_becomes_its_twin(tmp_path, name):
    is_legacy = name not in megatron.NAMES
    backbone = nemo.FIXTURES / f"{name}.nemo" if is_legacy else megatron.unpacked(name, tmp_path)
    archive = train(make_config(tmp_path, backbone, ANY_ANSWER, [KIND_TASK, ECHO_TASK]))
    folder, ids = exported(archive, tmp_path / "hf"), torch.arange(4, 30)
    assert_writes_our_tokens(archive, folder)
    ours = megatron.outputs(megatron.stage_of(backbone), ids)
    theirs = load_reference(folder)(ids[None]).logits[0, :, : ours.shape[1]]
    assert (ours - theirs).abs().max() < 1e-4


def test_a_t5_keeps_each_stacks_own_table(copy_of, tmp_path):
    keys = ["shared.weight", "decoder.embed_tokens.weight", "lm_head.weight"]
    backbone = hold_tables(copy_of("t5"), keys)
    archive = train(make_config(tmp_path, backbone, ANY_ANSWER))
    assert_writes_our_tokens(archive, exported(archive, tmp_path / "hf"), tasks=["kind"])


def test_shards_and_half_precision(tmp_path, monkeypatch, capsys):
    backbone = write_model(tmp_path / "backbone", "qwen3")
    load_reference(backbone).bfloat16().save_pretrained(backbone)
    archive = train(make_config(tmp_path, backbone, ANY_ANSWER))
    whole = exported(archive, tmp_path / "whole")
    assert load_file(whole / "model.safetensors")["model.norm.weight"].dtype == torch.bfloat16
    monkeypatch.setattr(safetensors_stream, "_SHARD_BYTES", 20_000)
    folder = exported(archive, tmp_path / "hf")
    assert len(list(folder.glob("model-*"))) > 2
    assert_writes_our_tokens(archive, folder, tasks=["kind"])
    assert exit_status("export", archive, "--format", "hf", "--output", whole, "--force") == 2
    assert "model.safetensors would be loaded too" in capsys.readouterr().err


def test_deep_tasks_are_left_out_with_a_notice(tuned, tmp_path, capsys):
    ptune("prompts", "rename", tuned("deep-gpt2"), "kind", "deep", "--output", tmp_path / "a.ptune")
    ptune("prompts", "remove", tmp_path / "a.ptune", "echo", "--output", tmp_path / "b.ptune")
    ptune("prompts", "merge", tuned("gpt2"), tmp_path / "b.ptune", "--output", tmp_path / "c.ptune")
    folder = exported(tmp_path / "c.ptune", tmp_path / "hf")
    assert "'deep' cannot be exported as hf" in capsys.readouterr().err
    assert list(usage_in(folder)["virtual_tokens"]) == ["kind", "echo"]


def test_another_backbone_and_the_backbone_itself_are_refused(tiny, tuned, tmp_path, capsys):
    other, export = write_model(tmp_path / "other", "gpt2", seed=1), ["export", tuned("gpt2")]
    flags, before = ["--format", "hf", "--force", "--output"], contents(tiny("gpt2"))
    assert exit_status(*export, *flags, tmp_path / "hf", "--backbone", other) == 2
    assert "has other weights" in capsys.readouterr().err
    assert not (tmp_path / "hf").exists()
    assert exit_status(*export, *flags, tiny("gpt2")) == 2
    assert contents(tiny("gpt2")) == before
