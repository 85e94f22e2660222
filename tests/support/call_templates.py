"""Chat templates that write tool calls in each of the published manners, and tools for them."""

import json
from dataclasses import replace

import transformers

from megatron_ptune.data.records import Record
from megatron_ptune.data.tokenization.detokenizer import Detokenizer
from megatron_ptune.inference.engine.answer_text import AnswerText
from megatron_ptune.inference.engine.requests import RequestBuilder
from megatron_ptune.tasks.resolve.chat import resolve_chat
from tests.support.chats import turns, write_chat_model
from tests.support.models import edit_config
from tests.support.runs import make_config, make_plan, write_rows

TOKENS = ["<fn>", "<id>", "<with>", "</fn>", "<why>", "</why>"]

_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_PAIRS = "{% for k, v in c.function.arguments | items %}"
_NEWLINE = "{{ '\n' }}"
_ON_A_NEW_LINE = "{{ '\n' if m.content or not loop.first else '' }}"


def _each(call):
    return "{% for c in m.tool_calls %}" + call + "{% endfor %}"


CALLS = {
    "json-in-tags": _each(
        f'{_ON_A_NEW_LINE}<call>\n{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}\n</call>'
    ),
    "bare-json": (  # as Llama's
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
        + _each(f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}')
    ),
    "json-list": (  # as Mistral's earlier ones
        "<fn>["
        + _each(
            f'{{"name": "{_NAME}", "arguments": {_ARGUMENTS}, "id": "{{{{ c.id }}}}"}}'
            "{{ '' if loop.last else ', ' }}"
        )
        + "]"
    ),
    "parted-by-tokens": _each(f"<fn>{_NAME}<id>{{{{ c.id }}}}<with>{_ARGUMENTS}"),  # its later ones
    "fenced": _each(f"<fn>function<with>{_NAME}\n```json\n{_ARGUMENTS}\n```</fn>"),
    "xml": _each(
        f"{_ON_A_NEW_LINE}<call>\n<function={_NAME}>\n{_PAIRS}<parameter={{{{ k }}}}>\n"
        "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
        "\n</parameter>\n{% endfor %}</function>\n</call>"
    ),
    "xml-in-tokens": _each(
        f"<fn>{_NAME}\n{_PAIRS}<key>{{{{ k }}}}</key>\n<value>"
        "{{ v if v is string else v | tojson }}</value>\n{% endfor %}</fn>"
    ),
    "none": None,
}
ONE_CALL_ALONE = ("bare-json",)
UNREADABLE = _each(f"<fn>[{_NAME}({_PAIRS}{{{{ k }}}}={{{{ v }}}}, {{% endfor %}})]")

# What each writes before an answer, and at the end of its prompt.
_THOUGHT = "{{ m.reasoning_content or '' }}"
REASONING = {
    "none": ("", ""),
    "optional": (f"{{% if m.reasoning_content %}}<think>{_THOUGHT}</think>{{% endif %}}", ""),
    "opened": (
        f"<think>\n{_THOUGHT}\n</think>\n\n",
        f"<think>{_NEWLINE}{{% if enable_thinking is false %}}{_NEWLINE}</think>\n\n{{% endif %}}",
    ),
    "own-tokens": (f"{{% if m.reasoning_content %}}<why>{_THOUGHT}</why>{{% endif %}}", ""),
}


def template_of(calls, reasoning="none"):
    """`calls` is the Jinja of a turn's calls, or None for a template that has no tools."""
    before, prompt_end = REASONING[reasoning]
    tools = "{% for t in tools or [] %}<open>{{ t | tojson }}<close>{% endfor %}" if calls else ""
    written = "{% if m.tool_calls %}" + calls + "{% endif %}" if calls else ""
    return (
        tools + "{% for m in messages %}<open>{{ m.role }}<mid>"
        "{% if m.role == 'assistant' %}" + before + "{{ m.content }}" + written + ""
        "{% else %}{{ m.content }}{% endif %}<close>{% endfor %}"
        "{% if add_generation_prompt %}<open>assistant<mid>" + prompt_end + "{% endif %}"
    )


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content="", **more):
    """The assistant's turn."""
    with_ids = [{"id": f"call{number:05}", **x} for number, x in enumerate(calls)]
    return {"role": "assistant", "content": content, "tool_calls": with_ids, **more}


def write_calling_model(source, folder, template, tokens=TOKENS):
    write_chat_model(source, folder, template)
    definition = json.loads((folder / "tokenizer.json").read_text())
    added = definition["added_tokens"]
    for text in tokens:
        added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": text})
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    edit_config(folder, max_position_embeddings=4000, vocab_size=added[-1]["id"] + 1)
    return folder


class Templates:
    """One tokenizer, on which any template's replies can be written and read, with no weights."""

    def __init__(self, source, folder, tokens=TOKENS):
        model = write_calling_model(source, folder / "model", template_of(None), tokens)
        task = {"taskname": "chat", "messages_field": "messages", "total_virtual_tokens": 1}
        changes = {"model.data.max_seq_length": 4000, "model.data.validation_ds": []}
        config = make_config(folder, model, changes, [task])
        write_rows(folder / "train.jsonl", [{"messages": turns("a", "b")}])
        self.plan = make_plan(config)
        self.tokenizer = self.plan.tokenizer
        self.theirs = transformers.AutoTokenizer.from_pretrained(model)

    def builder(self, source, **options):
        plan, task = self.plan, self.plan.prompts.tasks["chat"]
        given = replace(task.template, chat_template=source)
        source = resolve_chat("chat", given, plan.backbone.folder, self.tokenizer).chat_template
        task = replace(task, template=replace(task.template, chat_template=source))
        return RequestBuilder(task, options, plan.backbone, self.tokenizer)

    @staticmethod
    def question(tools, **more):
        return Record("a row", {"messages": turns("Go."), "tools": tools, **more})

    @staticmethod
    def learned(builder, turn, tools):
        """The tokens that training teaches for a turn, without the one that ends it."""
        row = builder.encoder.encode(
            Record("a row", {"messages": [*turns("Go."), turn], "tools": tools})
        )
        return row.decoder_ids[row.answer_start : -1].tolist()

    def read(self, request, tokens, decoder=None):
        """The whole reply, once it is known that a stream's pieces add up to it."""
        seen = [x for x in request.input.decoder_ids.tolist() if x >= 0]
        text, pieces = AnswerText(request, decoder or Detokenizer(self.tokenizer, seen)), []
        for token in tokens:
            text.add(token)
            pieces.append(text.news())
        whole = text.whole(has_ended=True)
        pieces.append(text.news(whole))
        assert "".join(x.text for x in pieces) == whole.text
        assert "".join(x.reasoning for x in pieces) == whole.reasoning
        self.streamed = streamed = [[] for _ in whole.calls]
        for piece in pieces:
            for number, (name, arguments) in enumerate(piece.call_texts):
                assert name == whole.calls[number]["function"]["name"]
                streamed[number] += filter(None, [arguments])
        assert [json.loads("".join(x)) for x in streamed] == [
            x["function"]["arguments"] for x in whole.calls
        ]
        return whole
