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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"a": "${b}", "b": "${a}"}, "Recursive interpolation"),
        ({"a": "${" * 500 + "b" + "}" * 500}, "nested too deeply"),
        ({"a": "${b}"}, "a: Interpolation key 'b' not found"),
    ],
)
def test_what_cannot_be_resolved_gets_one_message(settings, message):
    with pytest.raises(UserError, match=message):
        resolved(settings)


def test_data_stays_text_wherever_it_goes(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    texts = ["${oc.env:SECRET}", r"\${oc.env:SECRET}", r"a\\${b} ${", "${${c}}"]
    settings = {"names": texts, "user": texts[0], "choices": texts}
    assert resolved(as_literal(settings), "copy=${names}") == settings | {"copy": texts}
    assert resolved(write_yaml(tmp_path, to_yaml(settings))) == settings
    assert resolved(as_literal({"a": "???", "b": b"${c}"})) == {"a": "???", "b": "b'${c}'"}
