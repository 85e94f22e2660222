"""Chat templates that are put together from the habits of published ones, and rows for them."""

import json
from itertools import count

from tests.support.chats import write_chat_model
from tests.support.models import edit_config

_OPEN, _EMPTY = "{{ '<think>\n' }}", "{{ '<think>\n\n</think>\n\n' }}"
_BLOCK = "{{ '<think>\n' ~ thought ~ '\n</think>\n\n' }}"
_PARTING = (
    "{% set inline, _, text = text.rpartition('</think>') %}{% set text = text | trim %}"
    "{% set thought = m.reasoning_content or inline.replace('<think>', '') | trim %}"
)
_IF_LAST = "{% if loop.last %}" + _BLOCK + "{% endif %}"

# What each writes before an answer's text, and at the end of its prompt.
REASONING = {
    "unknown": ("", ""),
    "in-the-last-turn": (_PARTING + _IF_LAST, ""),
    "opened-and-cut": (_PARTING, _OPEN),
    "opened-and-last": (_PARTING + _IF_LAST, _OPEN),
    "opened-and-kept": (_PARTING + _BLOCK, _OPEN),
    "closed": (_PARTING + _IF_LAST, _EMPTY),
    "closed-only-when-asked": (_PARTING, _EMPTY),
}
HABITS = {
    "arguments": {
        "object": "{{ c.function.arguments | tojson }}",
        "items": "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}",
        "text": "{{ c.function.arguments }}",
    },
    "ids": {
        "unread": "",
        "nine": "{% if c.id | length != 9 %}{{ raise_exception('no id') }}{% endif %}",
    },
    "tools": {
        "whole": "{{ t | tojson }}",
        "nested": "{{ t.function.name }}",
        "bare": "{{ t.name }}",
    },
    "parts": {
        "unread": "{% set text = m.content %}",
        "read": "{% set text = m.content if m.content is string else "
        "m.content | map(attribute='text') | join('|') %}",
    },
}
# For each, the turns that are written, and whether a turn's text, calls and name are.
LOSSES = {
    "nothing": {},
    "system": {"turns": "m.role != 'system'"},
    "later-system": {"turns": "m.role != 'system' or m is sameas messages[0]"},
    "results": {"turns": "m.role != 'tool'"},
    "text-beside-calls": {"text": "not m.tool_calls"},
    "second-call": {"calls": "(m.tool_calls or [])[:1]"},
    "names": {"name": "false"},
}


def template_of(reasoning="unknown", loss="nothing", **habits):
    chosen = {name: x[habits.get(name, next(iter(x)))] for name, x in HABITS.items()}
    kept = {"turns": "true", "text": "true", "calls": "m.tool_calls or []", "name": "m.name"}
    kept |= LOSSES[loss]
    before_answer, prompt_end = REASONING[reasoning]
    return "".join(
        [
            f"{{% for t in tools or [] %}}<open>{chosen['tools']}<close>{{% endfor %}}",
            f"{{% for m in messages if m.role != 'deve' ~ 'loper' and ({kept['turns']}) %}}",
            f"{chosen['parts']}<open>{{{{ m.role }}}}",
            f"{{% if m.role == 'user' and {kept['name']} %}} {{{{ m.name }}}}{{% endif %}}<mid>",
            f"{{% if m.role == 'assistant' %}}{before_answer}",
            f"{{% if {kept['text']} %}}{{{{ text }}}}{{% endif %}}",
            f"{{% for c in {kept['calls']} %}}{chosen['ids']}",
            f"[{{{{ c.function.name }}}} {chosen['arguments']}]{{% endfor %}}",
            "{% else %}{{ text }}{% endif %}<close>{% endfor %}",
            f"{{% if add_generation_prompt %}}<open>assistant<mid>{prompt_end}{{% endif %}}",
        ]
    )


def write_reasoning_model(source, folder, template, *, special_tags=False):
    """Its tags are tokens, and so are two newlines, as in published vocabularies."""
    write_chat_model(source, folder, template)
    definition = json.loads((folder / "tokenizer.json").read_text())
    added = definition["added_tokens"]
    for text, is_special in [
        ("<think>", special_tags),
        ("</think>", special_tags),
        ("\n\n", False),
    ]:
        added.append(
            added[-1] | {"id": added[-1]["id"] + 1, "content": text, "special": is_special}
        )
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    edit_config(folder, max_position_embeddings=2000, vocab_size=added[-1]["id"] + 1)
    return folder


def draw_conversation(random):
    """Returns messages and tools in OpenAI's form. Each piece is a word of its own, as `w7x`."""
    numbers = count()

    def word():
        return f"w{next(numbers)}x"

    def answer(calls=0):
        turn = {"role": "assistant", "content": "" if calls and random.random() < 0.6 else word()}
        if random.random() < 0.2:
            turn["reasoning_content"] = word()
        elif random.random() < 0.2:
            turn["content"] = f"<think>\n{word()}\n</think>\n\n{turn['content']}"
        if calls:
            turn["tool_calls"] = [call() for _ in range(calls)]
        return turn

    def call():
        function = {"name": word(), "arguments": {"key": word()}}
        return {"id": f"id{next(numbers):07}", "type": "function", "function": function}

    messages, has_tools = [], random.random() < 0.5
    for chance_of_system in [0.5, 0.2, 0.2][: random.randint(1, 3)]:
        if random.random() < chance_of_system:
            messages.append({"role": "system", "content": word()})
        messages.append({"role": "user", "content": word()})
        if random.random() < 0.15:
            messages[-1]["name"] = word()
        if has_tools and random.random() < 0.6:
            messages.append(calling := answer(calls=random.choice([1, 1, 2])))
            for x in calling["tool_calls"]:
                messages.append({"role": "tool", "tool_call_id": x["id"], "content": word()})
        messages.append(answer())
    function = {"name": word(), "parameters": {"type": "object"}}
    return messages, [{"type": "function", "function": function}] if has_tools else None


def respelt(messages, tools, random):
    """Returns a row with the same conversation, in one of the forms in which they are published."""
    spell = random.choice([_as_openai, _as_older_openai, _as_sharegpt])
    row = {"messages": [spell(dict(turn)) for turn in messages]}
    functions = [tool["function"] for tool in tools or []]
    if spell is _as_older_openai:
        return row | {"functions": functions}
    return row | {"tools": json.dumps(functions) if spell is _as_sharegpt else tools}


def with_arguments_as_text(turn):
    def as_text(function):
        return function | {"arguments": json.dumps(function["arguments"])}

    calls = [x | {"function": as_text(x["function"])} for x in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn


def _as_openai(turn):
    role = "developer" if turn["role"] == "system" else turn["role"]
    content = [{"type": "text", "text": turn["content"]}] if turn["content"] else None
    return with_arguments_as_text(turn) | {"role": role, "content": content}


def _as_older_openai(turn):
    turn = with_arguments_as_text(turn)
    if len(turn.get("tool_calls", ())) == 1:
        turn["function_call"] = turn.pop("tool_calls")[0]["function"]
    if turn.pop("tool_call_id", None):
        turn["role"] = "function"
    if "reasoning_content" in turn:
        turn["reasoning"] = turn.pop("reasoning_content")
    return turn


def _as_sharegpt(turn):
    speakers = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
    speaker, value = speakers[turn.pop("role")], turn.pop("content")
    turn.pop("tool_call_id", None)
    if "tool_calls" in turn and not value.rpartition("</think>")[2].strip():
        calls = json.dumps([call["function"] for call in turn.pop("tool_calls")])
        speaker, value = "function_call", value + calls
    return turn | {"from": speaker, "value": value}
