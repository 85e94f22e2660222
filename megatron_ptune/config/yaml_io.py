"""From YAML and `key=value` overrides to a checked section, and back."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from megatron_ptune.config.section import Section, SettingError
from megatron_ptune.config.task import is_template_key
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import TextFile, is_valid_unicode

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
SectionT = TypeVar("SectionT", bound=Section)

# Like templates, these hold the user's words, in which `${price}` is a dollar sign and a field.
_VERBATIM_KEYS = frozenset({"new_prompt_init_text", "choices", "end_strings"})
# YAML 1.1 takes these for line ends. While it reads, code points that no text uses stand in.
_UNICODE_LINE_ENDS, _STAND_INS = "\x85\u2028\u2029", "\ufdd0\ufdd1\ufdd2"


def load_settings(
    schema: type[SectionT],
    source: ConfigSource,
    overrides: Sequence[str] = (),
    origin: str = "config",
    adapt: Callable[[dict[str, Any], str], None] | None = None,
) -> SectionT:
    """Read a YAML file or a mapping, apply overrides, resolve `${...}` and check the result.

    `adapt` may edit the plain settings before they are checked. It is also given their origin.
    """
    origin = origin_of(source, origin)
    if isinstance(source, DictConfig):
        settings = OmegaConf.to_container(source)
    else:
        settings = source if isinstance(source, Mapping) else _read_yaml(origin)
    try:
        tree = OmegaConf.create(_escape(settings, verbatim=True))
        for override in overrides:
            _apply_override(tree, override)
        resolved = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{origin}: {error.full_key} is ???. Give it a value.") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{origin}: {error.full_key}: {str(error).splitlines()[0]}.") from None
    if adapt is not None:
        adapt(cast(dict[str, Any], resolved), origin)
    return check_settings(schema, resolved, origin)


def origin_of(source: ConfigSource, default: str = "config") -> str:
    """What messages call it."""
    return default if isinstance(source, Mapping) else os.fspath(source)


def check_settings(
    schema: type[SectionT], settings: Any, origin: str, within: str = ""
) -> SectionT:
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        # A union reports a key once for each of its types: the first is enough.
        problems: dict[str, str] = {}
        for details in error.errors():
            problems.setdefault(*_describe(details, settings))
        lines = [f"{origin}: {within}{key}: {problem}" for key, problem in problems.items()]
        raise UserError("\n".join(lines)) from None


def to_yaml(settings: Mapping[str, Any]) -> str:
    """Text that loads back the same."""
    return yaml.dump(as_literal(settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def as_literal(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings in which `load_settings` finds nothing to interpolate."""
    return dict(_escape(settings, verbatim=False))


def as_override(key: str, value: Any) -> str:
    return f"{key}={json.dumps(_escape(value, key, verbatim=False), ensure_ascii=False)}"


def backbone_override(path: str | os.PathLike[str] | None) -> list[str]:
    return [] if path is None else [as_override("model.language_model_path", os.fspath(path))]


class _Loader(yaml.SafeLoader):
    """YAML that keeps values as typed, and refuses a repeated key instead of taking the last."""

    def __init__(self, text: str) -> None:
        super().__init__(text.translate(str.maketrans(_UNICODE_LINE_ENDS, _STAND_INS)))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return node.value.translate(str.maketrans(_STAND_INS, _UNICODE_LINE_ENDS))

    def construct_typed(self, node: yaml.ScalarNode) -> Any:
        """A number or switch only if it would be written back the same: `007` and `1.50` are not.

        The rest stay text, which the schema converts where it wants a number or a switch.
        """
        with suppress(ValueError):
            if json.dumps(value := json.loads(node.value)) == node.value:
                return value
        return node.value


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Double quotes are the one style that escapes line ends."""
        has_line_end = any(end in text for end in f"\n{_UNICODE_LINE_ENDS}")
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if has_line_end else None)


_Dumper.add_representer(str, _Dumper.represent_text)
_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_text)
for _tag in ("bool", "float", "int", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_typed)


def _read_yaml(path: str) -> dict[str, Any]:
    with TextFile(path) as file:
        text = file.read()
    for number, line in enumerate(text.split("\n"), 1):
        if not is_valid_unicode(line):
            raise UserError(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.")
    try:
        settings = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path}{where}: {error.problem}. Indent with spaces, and put text in quotes."
        ) from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML text: {str(error).splitlines()[0]}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no settings. configs/ has examples to start from.")
    return settings


def _apply_override(tree: DictConfig, override: str) -> None:
    key, value = _parse_override(override)
    try:
        OmegaConf.update(tree, key, _escape(value, key, verbatim=True))
    except (TypeError, ValueError, IndexError) as error:
        raise UserError(
            f"{key} cannot be set ({str(error).splitlines()[0]}). An entry of a list goes by its "
            "number from 0, as in model.task_templates.0.answer_field."
        ) from None


def _parse_override(override: str) -> tuple[str, Any]:
    key, separator, text = override.lstrip("+").partition("=")  # Hydra's mark of a new key
    if not (key and separator):
        raise UserError(f"{override!r} is not an override. Write it as trainer.max_steps=300.")
    if is_template_key(key.rpartition(".")[2]) and text != "null":
        return key, text
    try:
        return key, yaml.load(text, _Loader)
    except yaml.YAMLError:
        raise UserError(f"{override!r}: the value is not valid YAML. Put it in quotes.") from None


def _escape(value: Any, key: str = "", *, verbatim: bool) -> Any:
    """A copy in plain types, with `${` escaped in the verbatim keys, or else in all the others."""
    if isinstance(value, Mapping):
        return {name: _escape(item, str(name), verbatim=verbatim) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item, key, verbatim=verbatim) for item in value]
    if isinstance(value, str):
        is_verbatim = any(x in _VERBATIM_KEYS or is_template_key(x) for x in key.split("."))
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if is_verbatim == verbatim else value
    return value if isinstance(value, int | float | None) else str(value)


def _describe(details: ErrorDetails, settings: Any) -> tuple[str, str]:
    """The dotted key that a validation error is about, and what is wrong with it."""
    key = ""
    for step in details["loc"]:
        if isinstance(settings, list) and isinstance(step, int):
            key, settings = f"{key}[{step}]", settings[step] if step < len(settings) else None
        elif isinstance(settings, dict):
            key, settings = f"{key}.{step}", settings.get(step)
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        key += f".{cause.key}"
    if cause is not None:
        problem = str(cause)
    elif details["type"] == "missing":
        problem = "is required"
    elif details["type"] == "model_type":
        problem = f"should be a section with keys of its own, not {details['input']!r}"
    else:
        expected = details["msg"].removeprefix("Input ").replace("tuple", "list")
        problem = f"{expected}, not {details['input']!r}"
    return key.lstrip("."), problem if problem[-1] in ".?" else f"{problem}."
