import pytest
from omegaconf import OmegaConf
from pydantic import ConfigDict

from megatron_ptune import UserError
from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.section import Section
from megatron_ptune.config.yaml_io import load_settings, to_yaml
from tests.support.short_config import write_yaml


class Anything(Section):
    model_config = ConfigDict(extra="allow")


def resolved(settings, *overrides):
    return load_settings(Anything, settings, overrides).model_dump()


def test_the_result_is_omegaconfs(monkeypatch):
    monkeypatch.setenv("PLACE", "/data/${not_a_key}")
    monkeypatch.setenv("STEPS", "12")
    settings = {
        "through": "${copy.files[1]}",
        "copy": "${section}",
        "section": {"files": ["${root}/a", "${..name}.b"], "name": "${which}", "size": 3},
        "nested": "${section.${which}}",
        "which": "${oc.select:absent,size}",
        "selected": "${oc.select:root,unused}",
        "root": "${oc.env:PLACE}",
        "steps": "${oc.decode:${oc.env:STEPS}}",
        "created": "${oc.create:{steps: ${oc.env:STEPS}, sizes: [1, 2]}}",
        "address": "${root}:${which}",
        "unset": "${oc.env:PTUNE_UNSET,null}",
        "values": "${oc.dict.values:section}",
        "escaped": r"\${root} \\${which}",
    }
    assert resolved(settings) == OmegaConf.to_container(OmegaConf.create(settings), resolve=True)


def growing(first, each):
    return {"a0": first} | {f"a{n}": each(n - 1) for n in range(1, 12)}


TEXTS = growing("x" * 10, lambda n: f"${{a{n}}}" * 9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (TEXTS, "a6: .* more than 4,000,000 characters"),
        (dict(reversed(TEXTS.items())), "a6: .* more than 4,000,000 characters"),
        (growing("x", lambda n: f"${{oc.select:a{n}}}" * 9), "more than 4,000,000 characters"),
        (growing(["x"], lambda n: [f"${{a{n}}}"] * 9), "more than 10,000 values"),
        ({"a": "${b}", "b": "${a}"}, "leads back to itself"),
        ({f"a{n}": f"${{a{n + 1}}}" for n in range(40)}, "through more than 32"),
        ({"a": "${" * 33 + "b" + "}" * 33}, "may have 32 of them"),
        ({"a": "${oc.create:'[&a [x, x], &b [*a, *a], [*b, *b]]'}"}, "a: oc.create and"),
        ({"a": r"${oc.create:{b: x, c: '\${.b}\${.b}'}}"}, "a: oc.create and"),
        ({"a": "${oc.create:${b}}", "b": "[1]"}, "a: oc.create and"),
        ({"a": "${ oc.decode :${b}}", "b": "[1]"}, "a: oc.create and"),
        ({"a": "${oc.${c}:${b}}", "b": "[1]", "c": "decode"}, "a: oc.create and"),
        ({"a": ["${b}"] * 5001}, "more than 5,000"),
    ],
)
def test_a_runaway_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        resolved(settings)


def test_an_override_does_not_resolve_what_it_replaces():
    with pytest.raises(UserError, match="4,000,000 characters"):
        resolved(TEXTS, "a11.key=1", "a10={key: 1}")


def test_data_stays_text_wherever_it_goes(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    texts = ["${oc.env:SECRET}", r"\${oc.env:SECRET}", r"a\\${b} ${", "${${c}}"]
    settings = {"names": texts, "user": texts[0], "choices": texts}
    assert resolved(as_literal(settings), "copy=${names}") == settings | {"copy": texts}
    assert resolved(write_yaml(tmp_path, to_yaml(settings))) == settings
    assert resolved(as_literal({"a": "???", "b": b"${c}"})) == {"a": "???", "b": "b'${c}'"}
