"""A backbone's chat template, as Jinja source that depends on nothing else."""

import json
import re
from datetime import date

from megatron_ptune.config.limits import MAX_BYTES
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.text_files import TextFile

_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PINNED = "{# With the special tokens and the date that the prompt is tuned with. #}\n"


def read_chat_template(folder: ModelFolder) -> str | None:
    if path := folder.find("chat_template.jinja"):
        with TextFile(path, max_bytes=MAX_BYTES) as file:
            return file.read()
    source = folder.settings("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = next((x["template"] for x in source if x["name"] == "default"), None)
    return source if isinstance(source, str) else None


def is_pinned(source: str) -> bool:
    return source.startswith(_PINNED)


def pinned(source: str, folder: ModelFolder, tokenizer: Tokenizer) -> str:
    """It then gives the same text on any day, and whatever becomes of the backbone's files."""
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
    return _PINNED + assignments + _as_plain_jinja(source)


def for_transformers(pinned_source: str) -> str:
    """Its dates are written out, since only our renderer can keep to one day."""
    source = pinned_source.removeprefix(_PINNED)
    pin = re.search(r'\{% set strftime_now = strftime_on\("(.*?)"\) %\}\n', source)
    if pin is None:
        return source
    day = date.fromisoformat(pin[1])
    source = source.replace(pin[0], "")
    return _DATE_CALL.sub(lambda call: json.dumps(day.strftime(call[2])), source)


def is_pinned_from(stored: str | None, given: str) -> bool:
    return stored is not None and stored.endswith(_as_plain_jinja(given))


def may_start_with_bos(pinned_source: str) -> bool:
    """Where the BOS is just the token that opens every turn, it stays in its turn."""
    return "{% set bos_token = " in pinned_source


def _as_plain_jinja(source: str) -> str:
    return _GENERATION_TAG.sub(lambda x: f"{x[1]}{'endif' if x[2] else 'if true'}{x[3]}", source)
