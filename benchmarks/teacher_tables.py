"""The table of distillation."""

from benchmarks.markdown import Json, read, table

_NAME = "distillation"


def _case(name: str) -> Json:
    return next(case for case in read(_NAME)["cases"] if case["name"] == name)


def document() -> str:
    case = _case("document")
    none, ours, whole = (case[key] for key in ("loss_no_context", "loss", "loss_whole_text"))
    row = [case["rows"], case["virtual_tokens"], *(f"{x:.3f}" for x in (none, ours, whole))]
    columns = ["Questions", "Virtual tokens", "No context", "Distilled", "Whole text", "Gap closed"]
    return table(_NAME, columns, [[*row, f"{(none - ours) / (none - whole):.0%}"]])
