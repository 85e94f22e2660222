"""A chat's tools and template options, as a row's fields and as the choice that binds its calls."""

from dataclasses import replace
from typing import Any

from megatron_ptune.config.specs.template import Template
from megatron_ptune.inference.engine.reply_grammar import ToolChoice
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.server.api_errors import refusal
from megatron_ptune.server.openai_requests import ChatBody, NamedTool
from megatron_ptune.utils.errors import suggest

_OWN_VARIABLES = ("messages", "add_generation_prompt", "tools", "documents")


def tool_choice(body: ChatBody) -> ToolChoice:
    """Returns the calls that a body allows."""
    functions, given = [tool.function for tool in body.tools or ()], body.tool_choice
    names = [function.name for function in functions]
    if len(set(names)) < len(names):
        raise refusal("tools", "has two functions of one name. Rename one.")
    strict = frozenset(function.name for function in functions if function.strict)
    choice = ToolChoice(strict=strict, parallel=body.parallel_tool_calls is not False)
    if not names and given not in (None, "auto", "none"):
        raise refusal("tool_choice", "asks for a call, but there are no tools. Give some.")
    if not names:  # a client that gives no tools reads only the content
        return replace(choice, mode="none")
    if not isinstance(given, NamedTool):
        return replace(choice, mode=given or "auto")
    if (name := given.function.name) not in names:
        raise refusal("tool_choice", f"{name!r} is none of the tools. {suggest(name, names)}")
    return replace(choice, mode="required", name=name)


def template_fields(body: ChatBody, template: Template) -> dict[str, Any]:
    """Returns the fields through which a row gives its chat template the body's options."""
    options, tools = dict(body.chat_template_kwargs or {}), body.tools or []
    if taken := [name for name in _OWN_VARIABLES if name in options]:
        raise refusal("chat_template_kwargs", f"cannot set {taken[0]!r}. Leave it out.")
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in (template.chat_template or ""):
            raise refusal("reasoning_effort", "the chat template does not read it. Leave it out.")
        options["reasoning_effort"] = body.reasoning_effort
    listed = [x.given for x in tools if body.tool_choice != "none"]
    fields = {"tools": listed, "chat_template_kwargs": options}
    for name, value in fields.items():
        if value and template.messages_field is None:
            raise refusal(name, "is for conversations, and the task has no messages_field.")
    return {name: value for name, value in fields.items() if value}


def check_calls_can_be_read(body: ChatBody, request: Request) -> None:
    """Refuse tools whose calls could only come back as text."""
    if not body.tools or body.tool_choice == "none":
        return
    if request.input.reply is None:
        raise refusal("tools", "is not for a task that has choices. Leave it out.")
    if request.input.reply.calls is None:
        raise refusal(
            "tools",
            "the chat template writes calls in a form that cannot be read back. Tune a task with "
            "chat_template: built-in-tools.",
        )
