"""The tables of steps on long rows."""

from benchmarks.markdown import CASE_COLUMNS, Json, case_cells, ratio, read, table


def _with_lead(case: Json, name: str, ours: str) -> str:
    seconds = case[f"{name}_seconds"]
    return f"{seconds:.2f} ({ratio(seconds, case[f'{ours}_seconds'], digits=2):.1f}×)"


def shared_passages() -> str:
    rows = [
        [*case_cells(x), f"{x['shared_seconds']:.2f}", _with_lead(x, "unshared", "shared")]
        for x in read("shared_passages")["cases"]
    ]
    return table("shared_passages", [*CASE_COLUMNS, "Shared, s", "Unshared, s"], rows)


def long_answers() -> str:
    rows = []
    for case in read("long_answers")["cases"]:
        peers = (_with_lead(case, name, "ours") for name in ("same_matmul", "peft"))
        rows.append([*case_cells(case), case["ours_seconds"], *peers, f"{case['share']:.0%}"])
    columns = ["Ours, s", "LoRA with our matmul, s", "LoRA in float32, s", "Share of peak"]
    return table("long_answers", [*CASE_COLUMNS, *columns], rows)
