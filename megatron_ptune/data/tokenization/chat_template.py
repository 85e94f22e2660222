"""A backbone's chat template, as Jinja source that depends on nothing else."""

import json
import re
from datetime import date

from megatron_ptune.config.limits import MAX_BYTES
from megatron_ptune.data.tokenization.built_in_tools import BUILT_IN_TOOLS, CALLS_AS_TEXT
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.utils.text_files import TextFile

_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PINNED = "{# With the special tokens and the date that the prompt is tuned with. #}\n"
_ADAPTED = "{# Rows are put into the forms that it reads. #}\n"
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_SETTINGS_FILES = ("tokenizer_config.json", "processor_config.json", "chat_template.json")


def read_chat_template(folder: ModelFolder) -> str | None:
    """Returns one template that renders with whichever of the folder's transformers would choose.

    The tokenizer's come before the processor's, and a file of Jinja before a setting.
    """
    named = {}
    for name, filename in _TEMPLATE_FILES.items():
        if path := folder.find(filename):
            with TextFile(path, max_bytes=MAX_BYTES) as file:
                named[name] = file.read()
    for filename in _SETTINGS_FILES:
        if "default" not in named:
            named = _templates_in(folder, filename) | named
    if not {"default", "tool_use"} <= named.keys():
        return named.get("default")
    # Jinja drops one newline at the end of a whole template.
    for_tools, default = (named[name].removesuffix("\n") for name in ("tool_use", "default"))
    return (
        f'{{% if tools %}}\n{for_tools}{{{{ "" }}}}{{% else %}}\n{default}{{{{ "" }}}}{{% endif %}}'
    )


def _templates_in(folder: ModelFolder, filename: str) -> dict[str, str]:
    given = folder.settings(filename).get("chat_template") or {}
    if isinstance(given, list) and all(isinstance(x, dict) for x in given):
        given = {x.get("name"): x.get("template") for x in given}
    named = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(source, str) for source in named.values()):
        raise folder.error(f"the chat_template in {filename} is no text. Mend that file")
    return named


def takes_rows_as_given(pinned_source: str) -> bool:
    """Returns whether a task was tuned on rows that were not put into its template's forms."""
    return not pinned_source.startswith(_PINNED + _ADAPTED)


def is_pinned(source: str) -> bool:
    """Returns whether a template's source came from `pinned`."""
    return source.startswith(_PINNED)


def pinned(source: str, folder: ModelFolder, tokenizer: Tokenizer) -> str:
    """Returns a template that gives the same text on any day, without the backbone's files."""
    settings = folder.settings("special_tokens_map.json") | folder.settings("tokenizer_config.json")
    spellings = {id_: name for name, id_ in tokenizer.special_ids.items()}
    tokens = {f"{x}_token": spellings.get(getattr(tokenizer.special, x)) for x in ("bos", "eos")}
    tokens |= {key: x for key, x in settings.items() if re.fullmatch(r"\w+_token", key)}
    values = {}
    for name, token in tokens.items():
        is_used = name in source or (name == "bos_token" and tokenizer.special.starts_with_bos)
        if is_used and isinstance(token, str | dict):
            spelling = token["content"] if isinstance(token, dict) else token
            values[name] = json.dumps(spelling, ensure_ascii=False)
    if "strftime_now" in source:
        values["strftime_now"] = f'strftime_on("{date.today()}")'
    assignments = "".join(f"{{% set {name} = {value} %}}\n" for name, value in values.items())
    return _PINNED + _ADAPTED + assignments + _as_plain_jinja(source)


def with_preamble(pinned_source: str, preamble: str) -> str:
    """Returns a pinned template that first runs some more Jinja."""
    header = _PINNED + _ADAPTED
    return header + preamble + pinned_source.removeprefix(header)


def for_transformers(pinned_source: str) -> str:
    """Returns a pinned template with its dates written out, for renderers that cannot pin them."""
    source = pinned_source.removeprefix(_PINNED).removeprefix(_ADAPTED)
    pin = re.search(r'\{% set strftime_now = strftime_on\("(.*?)"\) %\}\n', source)
    if pin is None:
        return source
    day = date.fromisoformat(pin[1])
    source = source.replace(pin[0], "")
    return _DATE_CALL.sub(lambda call: json.dumps(day.strftime(call[2])), source)


def is_pinned_from(stored: str | None, given: str) -> bool:
    """Returns whether the stored template is the given one, pinned."""
    if given == BUILT_IN_TOOLS:
        return CALLS_AS_TEXT in (stored or "")
    return stored is not None and stored.endswith(_as_plain_jinja(given))


def may_start_with_bos(pinned_source: str) -> bool:
    """Returns whether a template has a BOS of its own, and not just one that opens every turn."""
    return "{% set bos_token = " in pinned_source


def _as_plain_jinja(source: str) -> str:
    return _GENERATION_TAG.sub(lambda x: f"{x[1]}{'endif' if x[2] else 'if true'}{x[3]}", source)
