"""How a chat task's rows get their tokens: from text with slots, or rendered one by one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_ptune.config.specs.template import FIRST_MARKER, Template
from megatron_ptune.data.tokenization.built_in_tools import BUILT_IN_TOOLS, lacking_tools
from megatron_ptune.data.tokenization.chat_format import reduced_chat_format, shows_system_text
from megatron_ptune.data.tokenization.chat_template import (
    is_pinned,
    pinned,
    read_chat_template,
    with_preamble,
)
from megatron_ptune.data.tokenization.jinja_client import RunawayTemplateError, TemplateError
from megatron_ptune.data.tokenization.template_forms import TemplateForms
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_BY_HAND = "Write the turns out in a prompt_template"
_WITHOUT_SYSTEM = "Move any system text into user, or write the turns out in a prompt_template"


def is_resolved(template: Template) -> bool:
    """Return whether a chat's tokens no longer depend on the backbone's folder."""
    return template.chat_format is not None or is_pinned(template.chat_template or "")


def resolve_chat(
    task: str,
    template: Template,
    folder: ModelFolder,
    tokenizer: Tokenizer,
    prompt_replaces: str | None = None,
) -> Template:
    """Return the template with a `chat_format`, or else a `chat_template`.

    `prompt_replaces` names any text that another pass reads in place of the prompt.
    """
    replaces_tools = template.chat_template == BUILT_IN_TOOLS
    if replaces_tools and template.messages_field is None:
        raise UserError(f"chat_template: {BUILT_IN_TOOLS} needs a messages_field. Leave it out.")
    source = (None if replaces_tools else template.chat_template) or read_chat_template(folder)
    if source is None:
        raise UserError(
            f"{folder.name} has no chat template, which the task {task!r} needs. Name a chat "
            "model, or give the task a chat_template or a prompt_template."
        )
    options = template.chat_template_kwargs or {}
    for name in options:
        if name not in source:
            logger.warning(f"{name} has no effect: the chat template of {task!r} does not read it.")
    source = pinned(source, folder, tokenizer)
    if template.messages_field is not None:
        forms, has_system = TemplateForms(source, options), _takes_system_text(source, options)
        preamble = lacking_tools(forms, has_system=has_system, replaces=replaces_tools)
        source = with_preamble(source, preamble)
    rendered = replace(template, chat_template=source)

    def refusal(fault: object, fix: str) -> UserError:
        return UserError(
            f"For the task {task!r}, the chat template of {folder.name} {fault}. {fix}."
        )

    # Only the template itself can put such a text in the system's turn.
    needs_system_turn = prompt_replaces is not None and template.has_only_turns
    if needs_system_turn and not _takes_system_text(source, options):
        raise refusal(f"has no system turn for {prompt_replaces}", _BY_HAND)
    if template.messages_field is not None or needs_system_turn:
        return rendered
    try:
        has_system = template.system is not None
        chat_format = reduced_chat_format(source, options, tokenizer, has_system=has_system)
    except TemplateError as error:
        is_runaway = isinstance(error, RunawayTemplateError)
        raise refusal(error, _BY_HAND if is_runaway else _WITHOUT_SYSTEM) from None
    if chat_format is not None:
        return replace(template, chat_format=chat_format, chat_template=None)
    if has_system and not shows_system_text(source, options):
        raise refusal("leaves out the system's text", _WITHOUT_SYSTEM)
    if not template.has_only_turns:
        fix = (
            f"Have only {FIRST_MARKER} in before_system, and no before_user. Or {_BY_HAND.lower()}"
        )
        raise refusal("changes, repeats or leaves out a turn's text", fix)
    return rendered


def _takes_system_text(source: str, options: Mapping[str, Any]) -> bool:
    try:
        return shows_system_text(source, options)
    except TemplateError:
        return False
