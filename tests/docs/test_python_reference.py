"""docs/python.md covers the public API."""

from dataclasses import fields

import pytest

import megatron_ptune
from benchmarks.tables import ROOT

REFERENCE = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
RESULT_FIELDS = [field.name for field in fields(megatron_ptune.Generation)]


@pytest.mark.parametrize("name", [*megatron_ptune.__all__, *RESULT_FIELDS])
def test_a_public_name_is_documented(name):
    assert f"`{name}`" in REFERENCE
