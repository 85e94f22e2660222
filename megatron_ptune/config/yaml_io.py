"""From YAML and `key=value` overrides to a checked section, and back."""

import json
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from megatron_ptune.config.interpolation import escaped, for_omegaconf, resolve
from megatron_ptune.config.limits import MAX_BYTES, Budget, load_yaml
from megatron_ptune.config.section import Section, SettingError
from megatron_ptune.config.task import is_template_key
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import TextFile, is_valid_unicode

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
SectionT = TypeVar("SectionT", bound=Section)

BACKBONE_KEY = "model.language_model_path"

# YAML 1.1 takes these for line ends. While it reads, code points that no text uses stand in.
_UNICODE_LINE_ENDS, _STAND_INS = "\x85\u2028\u2029", "\ufdd0\ufdd1\ufdd2"
_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


def load_settings(
    schema: type[SectionT],
    source: ConfigSource,
    overrides: Sequence[str] = (),
    origin: str = "config",
    adapt: Callable[[dict[str, Any], str], None] | None = None,
    choose_backbone: Callable[[str, str], str] | None = None,
) -> SectionT:
    """Read a YAML file or a mapping, apply overrides, resolve `${...}` and check the result.

    `adapt` may edit the plain settings before they are checked. It is also given their origin.
    `choose_backbone` is given the one that was written and one that overrides it.
    """
    origin = origin_of(source, origin)
    if isinstance(source, DictConfig):
        settings = OmegaConf.to_container(source)
    else:
        settings = source if isinstance(source, Mapping) else _read_yaml(origin)
    budget = Budget(origin)
    budget.add_tree(settings)
    try:
        tree = OmegaConf.create(for_omegaconf(settings), flags={"allow_objects": True})
        for override in overrides:
            key, value = _parse_override(override)
            budget.subject = f"{origin}, with the override of {_SHORT.repr(key)},"
            budget.add_tree(value, depth=1 + key.count(".") + key.count("["))
            if choose_backbone is not None and key == BACKBONE_KEY and isinstance(value, str):
                model = settings.get("model") if isinstance(settings, Mapping) else None
                written = model.get("language_model_path") if isinstance(model, Mapping) else None
                value = choose_backbone(str(written or ""), value)
            _apply_override(tree, key, for_omegaconf(value, key))
        resolved = resolve(tree)
    except MissingMandatoryValue as error:
        raise UserError(f"{origin}: {error.full_key} is ???. Give it a value.") from None
    except OmegaConfBaseException as error:
        raise UserError(
            f"{origin}: {error.full_key}: {str(error).splitlines()[0].rstrip('.')}."
        ) from None
    except RecursionError:
        raise UserError(f"{origin}: a ${{...}} is nested too deeply. Write it out.") from None
    if adapt is not None:
        adapt(resolved, origin)
    return check_settings(schema, resolved, origin)


def origin_of(source: ConfigSource, default: str = "config") -> str:
    """Returns what messages call a config: its path, or `default` for a mapping."""
    return default if isinstance(source, Mapping) else os.fspath(source)


def check_settings(
    schema: type[SectionT], settings: Any, origin: str, within: str = ""
) -> SectionT:
    """Returns the settings as a section, or raises UserError with a line for each faulty key."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        # A union reports a key once for each of its types: the first is enough, with any keyword.
        problems: dict[str, str] = {}
        for details in error.errors():
            key, problem = _describe(details, settings)
            if key in problems and details["type"] == "literal_error":
                problems[key] += f" It may also be {details['ctx']['expected']}."
            problems.setdefault(key, problem)
        lines = [f"{origin}: {within}{key}: {problem}" for key, problem in problems.items()]
        raise UserError("\n".join(lines)) from None


def to_yaml(settings: Mapping[str, Any]) -> str:
    """Returns YAML text that loads back as the same settings."""
    return yaml.dump(escaped(settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def as_override(key: str, value: Any) -> str:
    """Returns the `key=value` that sets a key to exactly this value."""
    if _takes_plain_text(key) and isinstance(value, str):
        return f"{key}={value}"
    return f"{key}={json.dumps(escaped(value, key), ensure_ascii=False)}"


def listed_values(override: str) -> list[str]:
    """Returns the texts of a `key=A,B,C`. A comma within quotes or brackets parts nothing."""
    key, _, text = override.partition("=")
    listed = f"[{text}]"
    with suppress(yaml.YAMLError, RecursionError):
        node = None if _takes_plain_text(key) else yaml.compose(listed, yaml.SafeLoader)
        if isinstance(node, yaml.SequenceNode):
            return [listed[x.start_mark.index : x.end_mark.index] for x in node.value]
    return [text]


def backbone_override(path: str | os.PathLike[str] | None) -> list[str]:
    """Returns the overrides that choose this backbone, which are none without a path."""
    return [] if path is None else [as_override(BACKBONE_KEY, os.fspath(path))]


class _Loader(yaml.SafeLoader):
    """YAML that keeps values as typed, and refuses a repeated key instead of taking the last."""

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


def _load_yaml(text: str, origin: str) -> Any:
    text = text.translate(str.maketrans(_UNICODE_LINE_ENDS, _STAND_INS))
    return load_yaml(text, origin, _Loader)


def _read_yaml(path: str) -> dict[str, Any]:
    with TextFile(path, max_bytes=MAX_BYTES) as file:
        text = file.read()
    for number, line in enumerate(text.split("\n"), 1):
        if not is_valid_unicode(line):
            raise UserError(f"{path}, line {number}: not UTF-8. Save the file as UTF-8.")
    try:
        settings = _load_yaml(text, path)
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


def _apply_override(tree: DictConfig, key: str, value: Any) -> None:
    try:
        OmegaConf.update(tree, key, value)
    except (TypeError, ValueError, IndexError) as error:
        raise UserError(
            f"{key} cannot be set ({str(error).splitlines()[0]}). An entry of a list goes by its "
            "number from 0, as in model.task_templates.0.answer_field."
        ) from None


def _parse_override(override: str) -> tuple[str, Any]:
    key, separator, text = override.lstrip("+").partition("=")  # Hydra's mark of a new key
    if not (key and separator):
        raise UserError(f"{override!r} is not an override. Write it as trainer.max_steps=300.")
    if _takes_plain_text(key) and text != "null":
        return key, text
    try:
        return key, _load_yaml(text, f"the override of {key}")
    except yaml.YAMLError:
        raise UserError(f"{override!r}: the value is not valid YAML. Put it in quotes.") from None


def _takes_plain_text(key: str) -> bool:
    name = key.rpartition(".")[2]
    return is_template_key(name) or name == "answer_pattern"


def _shown(value: Any) -> str:
    try:
        return _SHORT.repr(value)
    except ValueError:  # Python does not print thousands of digits
        return "a number this long"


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
    given = _shown(details["input"])
    if cause is not None:
        problem = str(cause)
    elif details["type"] == "missing":
        problem = "is required"
    elif details["type"] == "model_type":
        problem = f"should be a section with keys of its own, not {given}"
    else:
        expected = details["msg"].removeprefix("Input ").replace("tuple", "list")
        problem = f"{expected}, not {given}"
    return key.lstrip("."), problem if problem[-1] in ".?" else f"{problem}."
