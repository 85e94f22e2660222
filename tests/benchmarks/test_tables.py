"""Results reach the tables of the docs with the right figures."""

import json
import shutil

import pytest

from benchmarks import markdown, recording, tables
from benchmarks.gpu.grid import (
    ATTENTION,
    BESIDE_PEFT,
    DECODING,
    FULL,
    INT8,
    OURS,
    PEFT,
    TORCH,
    TRAINING,
    TRITON,
)
from benchmarks.gpu.outcome_log import OutcomeLog
from benchmarks.gpu.report import timings_report
from benchmarks.gpu.results_file import ResultsFile
from benchmarks.gpu.shapes import QWEN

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


def test_a_new_result_reaches_its_table_and_the_readme(checkout):
    store_speed(speed_case(0.104, 1.996))
    assert {path.name for path in tables.outdated()} == {"README.md", "benchmarks.md"}

    tables.main()

    assert not tables.outdated()
    # The ratio of the printed times; that of the raw ones is 19.2.
    row = "| gpt2 | e2e × 16 | 20 | 2.00 | 0.10 (20.0×) | 50% |"
    assert row in (checkout / "docs/benchmarks.md").read_text(encoding="utf-8")
    assert "20.0× on gpt2" in (checkout / "README.md").read_text(encoding="utf-8")


def test_the_mean_is_of_its_own_cases_with_pefts_matmul(checkout):
    store_speed(
        speed_case(0.5, 2, matmul="onednn", ours_same_matmul_seconds=1),
        speed_case(1, 8),
        speed_case(0.01234, 1.2, deep=True, in_mean=False),
    )
    text = tables.TABLES["speed"]()
    assert "the first 2 cases, we have **4.00×**" in text
    assert "5.66× with our default one." in text
    assert "| 20 | 2.00 | 0.50 (4.0×) | 1.00 (2.0×) | 50% |" in text
    assert "| 20 deep | 1.20 | 0.012 (100.0×) | 0.012 (100.0×) | 50% |" in text


def test_recording_a_case_keeps_the_others_only_from_the_same_hardware(checkout):
    def times_after(case, hardware):
        recording.record_speed_case("make bench", case, hardware)
        return [x["ours_seconds"] for x in markdown.read("speed")["cases"]]

    assert times_after(speed_case(1, 9, deep=True, in_mean=False), "A") == [1]
    assert times_after(speed_case(2, 9), "A") == [2, 1]
    assert times_after(speed_case(3, 9), "A") == [3, 1]
    assert times_after(speed_case(4, 9), "B") == [4]


def gpu_turn(kind, backbone, side):
    return next(x for x in FULL.turns if (x.kind, x.backbone, x.side) == (kind, backbone, side))


def test_gpu_tables_have_only_what_is_measured(checkout):
    path = markdown.RESULTS / "gpu_timings.json"
    for old in (path, markdown.RESULTS / "gpu_tests.jsonl"):
        old.unlink(missing_ok=True)
    assert tables.TABLES["gpu-check"]().startswith("There are no figures for a GPU")
    assert "1B backbone" not in tables.headline()

    source = {
        "hardware": "1 H100",
        "software": "PyTorch",
        "command": "make",
        "absent": ["fla-core"],
    }
    results = ResultsFile(path, source, FULL)
    results.add_limits({"matrix_peak_flops": 8e14, "bytes_per_second": 3e12})
    ours = {"step_ms": 1.04, "needed_flops_per_second": 4e14, "busy_share": 0.91, "peak_gb": 3}
    decoding = {"tokens_per_second": 125, "bytes_per_step": 15e9}
    for kind, backbone, side, size, figures in [
        (BESIDE_PEFT, "1B", OURS, 0, ours | {"notices": ["Plain path."]}),
        (BESIDE_PEFT, "1B", PEFT, 0, {"step_ms": 19.96}),
        (BESIDE_PEFT, "1B", OURS, 1, ours | {"not_measured": "wrong"}),
        (BESIDE_PEFT, "1B", PEFT, 1, {"step_ms": 50}),
        (TRAINING, QWEN, OURS, 0, {"step_ms": 400, "tokens_per_second": 20380, "peak_gb": 30}),
        (DECODING, QWEN, OURS, 0, decoding | {"step_ms": 8}),
        (DECODING, QWEN, INT8, 0, {"step_ms": 5, "tokens_per_second": 200, "bytes_per_step": 6e9}),
        (ATTENTION, None, TORCH, 0, {"forward_ms": 1, "step_ms": 3}),
        (ATTENTION, None, TRITON, 0, {"forward_ms": 2, "step_ms": 6}),
    ]:
        turn = gpu_turn(kind, backbone, side)
        results.set_figures(turn, turn.sizes[size], figures)
    log = OutcomeLog(markdown.RESULTS / "gpu_tests.jsonl")
    log.start(source, [{"test": "a", "outcome": "passed"}, {"test": "b", "outcome": "cut off"}])

    text = tables.TABLES["gpu-check"]()
    for expected in [
        "| 1B | 40 × 16 | 1.0 | 20.0 | 20.0× |\n",
        "| 1B | 40 × 16 | 50% | 91% | 3.0 |\n",
        "| 1B | 250 × 16 | not measured | 50.0 |  |\n",
        "| Qwen2.5-7B | 4,096 × 2 | bf16 | 400.0 | 20,380 | 30.0 |",
        "| Qwen2.5-7B | 128 × 1 | bf16 | 8.00 | 125 | 62% |  |",
        "| Qwen2.5-7B | 128 × 1 | int8 | 5.00 | 200 | 40% | 1.60× |",
        "`make gpu-tests` on 1 H100: 1 passed, 1 cut off.",
    ]:
        assert expected in text
    assert "| 7B |" not in text
    for remark in [
        "- Not measured: beside PEFT, 1B, ours (250 × 16): `wrong`",
        "| 20.0× | 8.0× |",
        "- Notice: Plain path.",
        "| 64 | 3,000 × 4 | 0 | 1.00 | 2.00 | 3.00 | 6.00 | 0.50× |",
        "- Not installed: fla-core",
    ]:
        assert remark in timings_report(results.content)
        assert remark not in text
    assert "H100" not in tables.headline()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<!-- table: sped -->\n<!-- /table -->\n", "no table 'sped'"),
        ("<!-- table: speed -->\nProse.\n<!-- table: data -->\n<!-- /table -->\n", "each table"),
    ],
)
def test_a_wrong_marker_is_refused(tmp_path, text, message):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(SystemExit, match=message):
        tables.fill(page)
