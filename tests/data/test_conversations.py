"""Tasks with a messages_field, against transformers' tokens, masks, losses and answers."""

import json

import pytest
import torch
import transformers

from megatron_ptune import UserError, load, train
from tests.support.chats import CONVERSATION_TEMPLATES, turns
from tests.support.models import edit_config, load_reference
from tests.support.runs import DEEP, make_config, make_plan, read_metrics, write_rows

TASK = {"taskname": "chat", "messages_field": "messages", "total_virtual_tokens": 3}
TOOLS = CONVERSATION_TEMPLATES["tools"]
CALL = {"type": "function", "function": {"name": "weigh", "arguments": {"kg": 1.5, "n": 2}}}
WITH_A_CALL = [
    *turns("How heavy?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "Three."},
]
ROWS = [
    {"messages": turns("A plum?", "fruit")},
    {"messages": turns("yes", "yes", "yes", "<b>yes", "a\n\nb ", "yes", system="Sort.")},
    {"messages": turns("é?", "<think>hm</think>one", "So?", "two")},
    {"messages": WITH_A_CALL, "tools": [{"name": "weigh", "limit": 7}]},
]
THOUGHT = {"messages": turns("So?", "<think>hm</think>two")}


@pytest.fixture
def config_for(chat_model, tmp_path):
    def config_for(rows, template=TOOLS, changes=None, **task):
        changes = {"model.data.validation_ds": str(tmp_path / "train.jsonl"), **(changes or {})}
        backbone = chat_model(template)
        edit_config(backbone, max_position_embeddings=400)
        config = make_config(tmp_path, backbone, changes, [TASK | task])
        write_rows(tmp_path / "train.jsonl", rows)
        return config

    return config_for


def tokens_and_targets(config):
    """Of each row's real tokens."""
    found = []
    for row in make_plan(config).data.training.rows:
        is_target = [n - 1 in row.target_positions for n in range(len(row.decoder_ids))]
        pairs = zip(row.decoder_ids.tolist(), is_target, strict=True)
        found.append([(id_, target) for id_, target in pairs if id_ >= 0])
    return found


def spelt(config):
    plan = make_plan(config)
    rows = (row.decoder_ids for row in plan.data.training.rows)
    return [plan.tokenizer.spell(ids[ids >= 0].tolist()) for ids in rows]


def their_tokenizer(config):
    return transformers.AutoTokenizer.from_pretrained(config["model"]["language_model_path"])


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("tools", {}, [*ROWS, THOUGHT]),
        ("date-rewrite-and-call-end", {}, [*ROWS, THOUGHT]),
        ("reasoning", {}, [*ROWS[:2], ROWS[3], THOUGHT]),
        ("reasoning", {"enable_thinking": False}, ROWS[:1]),
        ("system-in-last-question", {}, [ROWS[0], *ROWS[2:], THOUGHT]),
    ],
)
def test_tokens_and_targets_equal_transformers(config_for, name, options, rows):
    config = config_for(rows, CONVERSATION_TEMPLATES[name], chat_template_kwargs=options)
    theirs = their_tokenizer(config)
    for row, ours in zip(rows, tokens_and_targets(config), strict=True):
        expected = theirs.apply_chat_template(
            row["messages"], row.get("tools"), return_assistant_tokens_mask=True, **options
        )
        pairs = list(
            zip(expected["input_ids"], map(bool, expected["assistant_masks"]), strict=True)
        )
        assert ours == pairs[: len(ours)]
        assert not theirs.decode(expected["input_ids"][len(ours) :]).strip()


def test_each_turn_follows_a_prompt_that_moves_the_system_text(config_for):
    template = CONVERSATION_TEMPLATES["system-in-last-question"]
    config = config_for(ROWS[1:2], template.replace("m is sameas last", "loop.last"))
    messages, expected = ROWS[1]["messages"], []
    for turn in (6, 4, 2):
        prompt = their_tokenizer(config).apply_chat_template(
            messages[:turn], tokenize=False, add_generation_prompt=True
        )
        assert "Sort." in prompt
        expected.append(f"{prompt} {messages[turn]['content']}<|endoftext|>")
    assert spelt(config) == expected
    origins = [row.origin.partition(", ")[2] for row in make_plan(config).data.training.rows]
    assert origins == ["line 1", "line 1, turn 4", "line 1, turn 2"]


def test_every_published_shape_gives_the_same_row(config_for):
    messages = turns("a", "1", "b", "2", system="s")
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": speakers[x["role"]], "value": x["content"]} for x in messages]
    parts = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
    shapes = [
        messages,
        sharegpt,
        json.dumps([{"from": x["role"], "content": x["content"]} for x in messages]),
        parts,
        [x | {"content": [{"type": "text", "value": x["content"]}]} for x in messages],
        [messages[0] | {"role": "developer"}, *messages[1:]],
        json.dumps(messages),
        str(messages),
        [x | {"tool_calls": None} for x in messages],
        [*messages, *turns("unanswered")],
    ]
    rows = [{"prompt": x} for x in shapes]
    rows += [{"prompt": messages[:-1], "completion": x} for x in (messages[-1:], "2", 2)]
    rows += [{"prompt": sharegpt[:-1], "completion": x} for x in (sharegpt[-1], messages[-1])]
    rows.append({"prompt": sharegpt[1:], "system": "s"})
    first, *others = tokens_and_targets(config_for(rows, messages_field="prompt"))
    assert others == [first] * len(others)


def test_every_published_form_of_a_call_gives_the_same_row(config_for):
    speakers = ["human", "function_call", "observation", "gpt"]
    values = ["How heavy?", json.dumps(CALL["function"]), "3", "Three."]
    sharegpt = [{"from": x, "value": y} for x, y in zip(speakers, values, strict=True)]
    rows = [ROWS[3], {"messages": sharegpt, "tools": json.dumps(ROWS[3]["tools"])}]
    text = json.dumps(CALL["function"]["arguments"], separators=(",", ":"))
    for calling in [
        {"tool_calls": [{"function": {"name": "weigh", "arguments": text}}]},
        {"function_call": {"name": "weigh", "arguments": text}},
        {"tool_calls": json.dumps([{"name": "weigh", "parameters": json.loads(text)}])},
        {"content": [{"type": "tool_call", "value": values[1]}]},
        {"content": [{"type": "tool_use", "name": "weigh", "input": json.loads(text)}]},
    ]:
        messages = [WITH_A_CALL[0], {"role": "assistant", **calling}, *WITH_A_CALL[2:]]
        rows.append(ROWS[3] | {"messages": messages})
    first, *others = tokens_and_targets(config_for(rows))
    assert others == [first] * len(others)


def test_a_rows_system_column_comes_before_the_tasks_text(config_for):
    rows = [{"messages": turns("a", "b"), "system": x} for x in ("Own.", "")]
    own, other = spelt(config_for(rows, system="Usual."))
    assert "Own." in own
    assert other == own.replace("Own.", "Usual.")
    with pytest.raises(UserError, match="has a system turn, and another text in 'system'"):
        make_plan(config_for([rows[0] | {"messages": turns("a", "b", system="Another.")}]))


def test_the_loss_can_be_on_some_turns_only(config_for):
    messages = turns("a", "x", "b", "y")
    weighted = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
    (last,) = tokens_and_targets(
        config := config_for([{"messages": messages}], assistant_turns="last")
    )
    assert their_tokenizer(config).decode([x for x, is_target in last if is_target]) == "y<close>"
    assert tokens_and_targets(config_for([{"messages": weighted}])) == [last]
    (greeted,) = tokens_and_targets(config_for([{"messages": turns(system="s") + messages[1:]}]))
    assert [x for x in greeted if x[1]] == [x for x in last if x[1]]


def test_no_text_of_a_row_becomes_a_special_token(config_for):
    def row(text):
        call = {"name": f"f{text}", "arguments": {text: [text]}}
        calling = {"role": "assistant", "content": text, "tool_calls": [call]}
        return {"messages": [*turns(text, system=text), calling], "tools": [{text: text}]}

    config = config_for([row("x"), row("<close><<open>")])
    special = set(make_plan(config).tokenizer.special_ids.values())
    plain, hostile = ([x for x in row if x[0] in special] for row in tokens_and_targets(config))
    assert hostile == plain
    assert spelt(config)[1].count("[<close> as text]<[<open> as text]") == 8


def test_a_long_conversation_loses_its_oldest_turns(config_for):
    recent = turns("b", "2", "c", "3", system="s")
    long = [recent[0], *turns("a" * 70, "1"), *recent[1:]]
    rounds = [WITH_A_CALL[0], *WITH_A_CALL[1:3] * 9, WITH_A_CALL[3]]
    rows = [{"messages": x} for x in (long, recent, rounds, WITH_A_CALL)]
    config = config_for(rows, changes={"model.data.max_seq_length": 96})
    cut, whole, fewer_rounds, one_round = spelt(config)
    assert (cut, fewer_rounds) == (whole, one_round)
    assert [x.truncated for x in make_plan(config).data.training.rows] == [True, False] * 2


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (turns("a"), "has no turn of the assistant's"),
        (turns("a", " "), "the assistant's last turn is empty"),
        (turns("a" * 500, "b"), "longer than model.data.max_seq_length"),
        ([{"role": "usr", "content": "a"}], "messages.0 has the role 'usr'. Did you mean 'user'"),
        ([{"role": "user"}], "messages.0 has no content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "has 'image' content"),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages.0 has no 'text'"),
        ([{"role": "user", "content": "a", "images": ["a.png"]}], "has 'images', which"),
        ([{"role": "user", "content": "a", "given_content": 1}], "which is reserved"),
        ([{"role": "assistant", "function_call": {"name": ""}}], "messages.0 has no name"),
        (["a", "b"], "messages.0 is no object"),
        ([], "has no turns"),
        (turns("a", "b", system="s"), r"the chat template fails \(no system\)"),
    ],
)
def test_a_bad_conversation_is_named(config_for, messages, message):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    template = refusal + TOOLS
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        make_plan(config_for([ROWS[0], {"messages": messages}], template))


def test_an_option_that_the_template_does_not_read_gets_a_notice(config_for, caplog):
    make_plan(config_for(ROWS, chat_template_kwargs={"enable_thinking": False}))
    assert "enable_thinking has no effect" in caplog.text


@pytest.mark.parametrize("text", ['{"n": ', '"n"', r'{"n": "\ud800"}'])
def test_arguments_that_are_no_json_object_are_refused(config_for, text):
    calling = WITH_A_CALL[1] | {"tool_calls": [{"name": "weigh", "arguments": text}]}
    with pytest.raises(UserError, match=r"line 1: .* needs a call's arguments as JSON"):
        make_plan(config_for([{"messages": [WITH_A_CALL[0], calling]}]))


def test_the_untuned_loss_and_answers_are_transformers(config_for):
    config = config_for(ROWS, changes={"model.virtual_prompt_style": "no-prompts"})
    model, theirs = load(train(config)), their_tokenizer(config)
    reference = load_reference(config["model"]["language_model_path"])
    total = count = 0
    for pairs in tokens_and_targets(config):
        ids, is_target = map(torch.tensor, zip(*pairs, strict=True))
        loss = reference(ids[None], labels=ids.masked_fill(~is_target, -100)[None]).loss.item()
        total, count = total + loss * is_target.sum().item(), count + is_target.sum().item()
    assert model.evaluate(config["model"]["data"]["train_ds"])["loss"] == pytest.approx(
        total / count
    )

    history = ROWS[1]["messages"][:-1]
    given = theirs.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt")
    expected = reference.generate(**given, max_new_tokens=5)[0, -5:].tolist()
    for inputs in (history, [history], ROWS[1], {"messages": history}):
        assert [x.tokens for x in model.generate(inputs, tokens_to_generate=5)] == [expected]
    assert model.generate("A plum?") == model.generate(turns("A plum?"))


@pytest.mark.parametrize("method", [{}, DEEP], ids=["shallow", "deep"])
def test_an_archive_and_a_resumed_run_keep_their_template(config_for, tmp_path, method):
    changes = method | {"exp_manager.report_rows": 4}
    config = config_for(ROWS, CONVERSATION_TEMPLATES["date-rewrite-and-call-end"], changes)
    train(config)
    (tmp_path / "model/chat_template.jinja").write_text("{{ raise_exception('changed since') }}")
    archive = train(config, ["trainer.max_steps=4"])
    data, loss = config["model"]["data"]["train_ds"], read_metrics(config, "val_loss")[-1]
    for shared in ("true", "false"):
        report = load(archive, [f"model.share_prefix={shared}"]).evaluate(data)
        assert report["loss"] == pytest.approx(loss, rel=1e-5)


def test_an_empty_block_of_reasoning_is_no_part_of_an_answer(config_for):
    rows = [{"messages": turns(x, x)} for x in "ab"]
    changes = {"model.virtual_prompt_style": "no-prompts"}
    config = config_for(rows, CONVERSATION_TEMPLATES["reasoning"], changes, choices="auto")
    (result,) = load(train(config)).generate("a")
    assert list(result.probabilities) == ["a", "b"]
    assert their_tokenizer(config).decode(result.tokens) == f"<think></think>{result.text}<close>"
