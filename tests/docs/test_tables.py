"""The figures in the docs are those of the results files."""

import json
import re
import shutil

import pytest

from benchmarks import markdown, recording, tables
from benchmarks.gpu.grid import FULL

CASE = {"backbone": "gpt2", "data": "e2e", "batch": 16, "virtual_tokens": 20, "deep": False}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy of the pages and the results, on which `tables` works instead."""
    shutil.copy(tables.ROOT / "README.md", tmp_path)
    shutil.copytree(tables.ROOT / "docs", tmp_path / "docs")
    shutil.copytree(markdown.RESULTS, tmp_path / "results")
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    for module in (markdown, recording):
        monkeypatch.setattr(module, "RESULTS", tmp_path / "results")
    return tmp_path


def speed_case(ours, peft, **changes):
    times = {"ours_seconds": ours, "ours_same_matmul_seconds": ours, "peft_seconds": peft}
    return CASE | {"in_mean": True, "matmul": "torch", "share_of_peak": 0.5} | times | changes


def store(name, results):
    (markdown.RESULTS / f"{name}.json").write_text(json.dumps(results))


def store_speed(*cases):
    store("speed", markdown.read("speed") | {"cases": cases})


def test_the_docs_are_up_to_date():
    names = [path.name for path in tables.outdated()]
    assert not names, "Run: python -m benchmarks.tables"


def test_each_table_is_on_one_page():
    text = "".join(page.read_text(encoding="utf-8") for page in tables.pages())
    assert sorted(re.findall(r"<!-- table: (\S+) -->", text)) == sorted(tables.TABLES)


def test_a_new_result_reaches_its_table_the_readme_and_the_chart(checkout):
    store_speed(speed_case(0.104, 1.996, peft_sorted_seconds=1.5))
    names = {path.name for path in tables.outdated()}
    assert names == {"README.md", "performance.md", "speed.svg"}

    tables.main()

    assert not tables.outdated()
    # The ratio of the printed times; that of the raw ones is 19.2.
    row = "| gpt2 | e2e × 16 | 20 | 0.10 | 2.00 | 20.0× | 1.50 | 15.0× | 50% |"
    assert row in (checkout / "docs/performance.md").read_text(encoding="utf-8")
    assert "20.0× on gpt2" in (checkout / "README.md").read_text(encoding="utf-8")
    assert "20.0×" in (checkout / "docs/speed.svg").read_text(encoding="utf-8")


def test_the_mean_is_of_its_own_cases_with_pefts_matmul(checkout):
    store_speed(
        speed_case(0.5, 2, matmul="onednn", ours_same_matmul_seconds=1, peft_compiled_seconds=1.5),
        speed_case(1, 8),
        speed_case(0.01234, 1.2, deep=True, in_mean=False),
    )
    text = tables.TABLES["speed"]()
    assert "the first 2 cases is **4.00×**" in text
    assert "| 20 | 0.50 | 2.00 | 4.0× | 1.00 | 2.0× | 1.50 | 3.0× | 50% |" in text
    assert "| 20 deep | 0.012 | 1.20 | 100.0× | 0.012 | 100.0× | not measured |  | 50% |" in text


def test_recording_a_case_keeps_the_others_only_from_the_same_hardware(checkout):
    def times_after(case, hardware):
        recording.record_speed_case("make bench", case, hardware)
        return [x["ours_seconds"] for x in markdown.read("speed")["cases"]]

    assert times_after(speed_case(1, 9, deep=True, in_mean=False), "A") == [1]
    assert times_after(speed_case(2, 9), "A") == [2, 1]
    assert times_after(speed_case(3, 9), "A") == [3, 1]
    assert times_after(speed_case(4, 9), "B") == [4]


def test_gpu_cells_are_not_measured_until_they_have_results(checkout):
    (markdown.RESULTS / "gpu_check.json").unlink(missing_ok=True)
    row = "| 1B | 40 × 16 | not measured | not measured |  | 8.0× | not measured |  |"
    assert row in tables.TABLES["gpu-check"]()

    cases = FULL.cases()
    ours = {"step_ms": 1.04, "needed_flops_per_second": 4e14, "busy_share": 0.91, "peak_gb": 3}
    cases[0] |= {"ours": ours | {"notices": ["Plain path."]}, "peft": {"step_ms": 19.96}}
    cases[1] |= {"ours": ours | {"not_measured": "wrong"}, "peft": {"step_ms": 50}}
    source = {"hardware": "1 H100", "software": "PyTorch", "command": "make gpu-check"}
    store("gpu_check", source | {"tests": None, "matrix_peak_flops": 8e14, "cases": cases})
    text = tables.TABLES["gpu-check"]()
    assert "| 1B | 40 × 16 | 1.0 | 20.0 | 20.0× | 8.0× | not measured |  |" in text
    assert "| 1B | 40 × 16 | 50% |  | 91% | not measured | 3.0 |" in text
    assert "| 1B | 250 × 16 | not measured | 50.0 |  | 3.0× |" in text
    assert "- Not measured: 1B, ours, rows of 250 tokens: `wrong`" in text
    assert "- Notice: Plain path." in text
    assert (
        "| Training speed, 1 H100, 1B backbone | 20.0× on rows of 40 tokens |" in tables.headline()
    )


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
