"""The figures in the docs are those of the results files."""

import json
import re
import shutil

import pytest

from benchmarks import tables


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy of the pages and the results, on which `tables` works instead."""
    shutil.copy(tables.ROOT / "README.md", tmp_path)
    shutil.copytree(tables.ROOT / "docs", tmp_path / "docs")
    shutil.copytree(tables.RESULTS, tmp_path / "results")
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    monkeypatch.setattr(tables, "RESULTS", tmp_path / "results")
    return tmp_path


def store_speed(**figures):
    case = {"backbone": "gpt2", "data": "e2e", "batch": 16, "virtual_tokens": 20}
    results = tables.read("speed") | {"cases": [case | {"share_of_peak": 0.5} | figures]}
    (tables.RESULTS / "speed.json").write_text(json.dumps(results))


def test_the_docs_are_up_to_date():
    names = [path.name for path in tables.outdated()]
    assert not names, "Run: python -m benchmarks.tables"


def test_each_table_is_on_one_page():
    text = "".join(page.read_text(encoding="utf-8") for page in tables.pages())
    assert sorted(re.findall(r"<!-- table: (\S+) -->", text)) == sorted(tables.TABLES)


def test_a_new_result_reaches_its_table_the_readme_and_the_chart(checkout):
    store_speed(ours_seconds=0.104, peft_seconds=1.996, peft_sorted_seconds=1.5)
    names = {path.name for path in tables.outdated()}
    assert names == {"README.md", "performance.md", "speed.svg"}

    tables.main()

    assert not tables.outdated()
    # The ratio of the printed times; that of the raw ones is 19.2.
    row = "| gpt2 | e2e × 16 | 20 | 0.10 | 2.00 | 20.0× | 1.50 | 15.0× | 50% |"
    assert row in (checkout / "docs/performance.md").read_text(encoding="utf-8")
    assert "20.0× on gpt2" in (checkout / "README.md").read_text(encoding="utf-8")
    assert "20.0×" in (checkout / "docs/speed.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<!-- table: sped -->\n<!-- /table -->\n", "no table 'sped'"),
        ("<!-- table: speed -->\nProse.\n<!-- table: gpu -->\n<!-- /table -->\n", "each table"),
    ],
)
def test_a_wrong_marker_is_refused(tmp_path, text, message):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(SystemExit, match=message):
        tables.fill(page)
