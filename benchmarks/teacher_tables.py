"""The table of distillation."""

from benchmarks.markdown import Json, read, table

_NAME = "distillation"


def _case(name: str) -> Json:
    return next(case for case in read(_NAME)["cases"] if case["name"] == name)


def document() -> str:
    rows = []
    for method, name in (
        ("Prefix of {virtual_tokens} tokens", "document"),
        ("Adapter", "document-adapter"),
    ):
        case = _case(name)
        none, ours, whole = (case[key] for key in ("loss_no_context", "loss", "loss_whole_text"))
        row = [method.format(**case), *(f"{x:.3f}" for x in (none, ours, whole))]
        rows.append([*row, f"{(none - ours) / (none - whole):.0%}", f"{case['gap_closed']:.0%}"])
    columns = ["Method", "No context", "Distilled", "Whole text", "Gap closed"]
    return table(_NAME, [*columns, "KL's gap closed"], rows)


def agreement() -> str:
    case = _case("agreement")
    shares = (case[key] for key in ("distilled", "whole_text", "teacher_right", "bare_right"))
    columns = ["Questions", "Adapter agrees", "Whole text agrees", "Teacher right", "Untuned right"]
    return table(_NAME, columns, [[case["rows"], *(f"{x:.0%}" for x in shares)]])
