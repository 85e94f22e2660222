"""Jinja that goes before a chat template which has no tools, and writes them as ordinary turns.

Calls are JSON in `<tool_call>` tags and results are in `<tool_response>` tags, as many models have
learned them. A conversation without tools, calls or results is rendered as it would be without.
"""

from megatron_ptune.data.tokenization.jinja_client import TemplateError
from megatron_ptune.data.tokenization.template_forms import TemplateForms

BUILT_IN_TOOLS = "built-in-tools"
"""The `chat_template` that stands for the backbone's, with these tools in place of any own."""

CALLS_AS_TEXT = """\
{% set built_in = namespace(turns=[], last="") %}
{% for m in messages %}
{% if m.role == "tool" %}
{% set said = m.content if m.content is string else m.content | tojson %}
{% set said = "<tool_response>\\n" ~ said ~ "\\n</tool_response>" %}
{% if built_in.last == "tool" %}
{% set said = built_in.turns[-1].content ~ "\\n" ~ said %}
{% set built_in.turns = built_in.turns[:-1] %}
{% endif %}
{% set built_in.turns = built_in.turns + [{"role": "user", "content": said}] %}
{% elif m.tool_calls %}
{% set said %}{{ m.content or "" }}{% for c in m.tool_calls %}\
{{ "\\n" if m.content or not loop.first else "" }}{{ "<tool_call>\\n" }}\
{{ {"name": c.function.name, "arguments": c.function.arguments} | tojson }}\
{{ "\\n</tool_call>" }}{% endfor %}{% endset %}
{% set built_in.turns = built_in.turns + [dict(m, content=said, tool_calls=[])] %}
{% else %}
{% set built_in.turns = built_in.turns + [m] %}
{% endif %}
{% set built_in.last = m.role %}
{% endfor %}
{% set messages = built_in.turns %}
"""

_HOW_TO_CALL = (
    r'{{ "\nTo call one, write its name and arguments like this:\n<tool_call>\n" }}'
    r"""{{ '{"name": "NAME", "arguments": {"KEY": "VALUE"}}\n</tool_call>' }}"""
)
_LISTING = """\
{% if tools %}
{% set listed %}Tools:{% for tool in tools %}{{ "\\n" }}{{ tool | tojson }}{% endfor %}\
HOW{% endset %}
{% set own = messages[0].content %}
{% set own = own if own is string else own | map(attribute="text") | join %}
{% if messages[0].role not in ["user", "assistant", "tool"] %}
{% set messages = [dict(messages[0], content=own ~ "\\n\\n" ~ listed)] + messages[1:] %}
{% else %}
{% set messages = FIRST %}
{% endif %}
{% set tools = none %}
{% endif %}
"""
_AS_SYSTEM_TURN = '[{"role": "system", "content": listed}] + messages'
_IN_FIRST_TURN = '[dict(messages[0], content=listed ~ "\\n\\n" ~ own)] + messages[1:]'


def lacking_tools(forms: TemplateForms, *, has_system: bool, replaces: bool) -> str:
    """Returns the Jinja that writes what a template does not: tools, calls, both or neither.

    With `replaces`, it writes both in the template's stead.
    """
    try:
        lists = not replaces and (forms.reads_openai_tools or forms.reads_bare_tools)
        calls = not replaces and forms.writes_calls
    except TemplateError:  # the task's row encoder says what is wrong with it
        return ""
    listing = _LISTING.replace("HOW", "" if calls else _HOW_TO_CALL)
    listing = listing.replace("FIRST", _AS_SYSTEM_TURN if has_system else _IN_FIRST_TURN)
    return ("" if lists else listing) + ("" if calls else CALLS_AS_TEXT)
