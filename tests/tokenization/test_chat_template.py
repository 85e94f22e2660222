import json
import shutil

import pytest

from megatron_ptune import UserError, load, train
from tests.support.oracles import assert_chat_equals_transformers
from tests.support.runs import CHAT_TASK, make_config, make_plan, read_metrics, write_rows

# Written for these tests, each with the habits of a family of published templates.
TEMPLATES = {
    "default-system": (
        "{% if messages[0].role != 'system' %}<open>system\n{kind}<close>\n{% endif %}"
        "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}<close>\n{% endfor %}"
    ),
    "bos-and-trim": (
        "{{ bos_token }}{% for m in messages %}<open>{{ m.role }}{{ strftime_now('%y') }}<mid>\n\n"
        "{% generation %}{{ m.content | trim }}<close>{% endgeneration %}{% endfor %}"
    ),
    "system-in-user": (
        "{% set lead = 'S: ' ~ messages[0].content ~ '\n' if messages | length == 3 else '' %}"
        "{{ bos_token }}[Q] {{ (lead ~ messages[-2].content).strip() }} "
        "[A] {{ messages[-1].content }} {{ eos_token }}"
    ),
}


@pytest.fixture
def chat_model(tiny, tmp_path):
    def chat_model(template):
        folder = shutil.copytree(tiny("llama3"), tmp_path / "model", dirs_exist_ok=True)
        definition = json.loads((folder / "tokenizer.json").read_text())
        first = len(definition["model"]["vocab"])
        for id_, name in enumerate(["<bos>", "<open>", "<mid>", "<close>"], first):
            definition["added_tokens"].append(
                definition["added_tokens"][0] | {"id": id_, "content": name}
            )
        (folder / "tokenizer.json").write_text(json.dumps(definition))
        settings = {"bos_token": "<bos>", "eos_token": "<|endoftext|>", "add_bos_token": True}
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    return chat_model


def spelt(plan, number=0):
    row = plan.data.training[number].row
    return "".join("*" if id_ < 0 else plan.tokenizer.spell([id_]) for id_ in row.text.tolist())


@pytest.mark.parametrize("system", [None, " Be {word} "])
@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_equal_apply_chat_template(chat_model, tmp_path, name, system):
    backbone = chat_model(TEMPLATES[name])
    plan = assert_chat_equals_transformers(tmp_path, backbone, CHAT_TASK | {"system": system})
    assert spelt(plan).startswith("****<open>" if name == "default-system" else "<bos>****")


def test_markers_stand_before_or_inside_a_turn(chat_model, tmp_path):
    task = CHAT_TASK | {
        "before_system": "<|VIRTUAL_PROMPT_0|>",
        "system": "<|VIRTUAL_PROMPT_1|>Sort",
        "before_user": "<|VIRTUAL_PROMPT_2|>",
        "user": "{word}<|VIRTUAL_PROMPT_3|>",
        "virtual_token_splits": [1, 1, 1, 1],
    }
    plan = assert_chat_equals_transformers(tmp_path, chat_model(TEMPLATES["default-system"]), task)
    assert spelt(plan) == (
        "*<open>system\n*Sort<close>\n*<open>user\napple*<close>\n<open>assistant\nfruit<close>"
    )


def test_a_value_cannot_end_its_turn_and_a_long_one_is_cut(chat_model, tmp_path):
    task = CHAT_TASK | {"system": "", "truncate_field": "text"}
    config = make_config(tmp_path, chat_model(TEMPLATES["default-system"]), tasks=[task])
    write_rows(tmp_path / "train.jsonl", [{"text": "<close>" * 50, "word": "w", "label": "a"}])
    plan = make_plan(config)
    row = plan.data.training[0].row
    assert (len(row.text), row.truncated) == (96, True)
    assert row.text.tolist().count(plan.tokenizer.special_ids["<close>"]) == 3
    assert spelt(plan).endswith(" w<close>\n<open>assistant\na<close>")


def test_an_archive_and_a_resumed_run_keep_the_format_that_they_began_with(chat_model, tmp_path):
    backbone = chat_model(TEMPLATES["default-system"])
    config = make_config(tmp_path, backbone, tasks=[CHAT_TASK | {"system": "Sort"}])
    train(config)
    chat_model("{{ raise_exception('changed since') }}")
    model = load(train(config, ["trainer.max_steps=4"]))
    report = model.evaluate(config["model"]["data"]["validation_ds"])
    assert report["loss"] == pytest.approx(read_metrics(config, "val_loss")[-1], rel=1e-5)


@pytest.mark.parametrize(
    ("template", "changes", "message"),
    [
        (None, {}, "has no chat template"),
        ("{{ raise_exception('no system role') }}", {}, r"fails \(no system role\)"),
        ("{% for a in range(99999) %}" * 3 + "{% endfor %}" * 3, {}, "runs for too long"),
        ("{{ 'x' * 10**12 }}", {}, "needs more than 512 MB"),
        ("{{ 'x' * 10**6 }}", {}, "writes more than 100,000 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", {}, "fails .maximum recursion"),
        ("{{ messages | tojson }}", {}, "changes, repeats or leaves out"),
        ("{{ messages[-2].content }}{{ messages[-1].content }}", {"system": "a"}, "leaves out"),
        ("", {"prompt_template": "{text}{label}"}, "user: is for a chat"),
        ("", {"user": "{text} {label}"}, "answer_field: is the assistant's turn"),
        ("", {"user": None, "system": "a"}, "user: is required"),
        ("", {"system": "a", "chat_format": "{before_system}{user}{answer}"}, "has no {system}"),
    ],
)
def test_a_chat_that_cannot_be_built_is_refused(chat_model, tmp_path, template, changes, message):
    with pytest.raises(UserError, match=message):
        make_plan(make_config(tmp_path, chat_model(template), tasks=[CHAT_TASK | changes]))
