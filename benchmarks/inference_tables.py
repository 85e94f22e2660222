"""The tables of prediction and serving, and of what adapters cost."""

from collections import defaultdict

from benchmarks.markdown import CASE_COLUMNS, Json, case_cells, ratio, read, span, table


def _rate(case: Json, name: str) -> float:
    return case[f"{name}_rows_per_second"]


def prediction() -> str:
    rows = []
    for case in read("prediction")["cases"]:
        ours, *peers = (_rate(case, name) for name in ("ours", "peft", "ctranslate2"))
        cells = [f"{peer:.2f} ({ratio(ours, peer, digits=2):.2f}×)" for peer in peers]
        same = f"{case['same_answers']} of {case['rows']}"
        int8, peer = _rate(case, "ours_int8"), _rate(case, "ctranslate2_int8")
        cells += [same, f"{int8:.2f}", f"{peer:.2f} ({ratio(int8, peer, digits=2):.2f}×)"]
        rows.append([*case_cells(case), f"{ours:.2f}", *cells])
    columns = [
        "Ours, rows/s",
        "PEFT",
        "CTranslate2",
        "Same text",
        "Ours, int8",
        "CTranslate2, int8",
    ]
    return table("prediction", [*CASE_COLUMNS, *columns], rows)


def decoding() -> str:
    rows = []
    for case in read("decoding")["cases"]:
        rows.append([case["weights"], case["answers"]])
        for ours, theirs in (("ours_plain", "llama_cpp_plain"), ("ours", "llama_cpp")):
            rows[-1] += [case[ours], f"{case[theirs]} ({case[ours] / case[theirs]:.2f}×)"]
    columns = ["Weights", "Answers", "Ours, tokens/s", "llama.cpp", "Ours, with drafts"]
    return table("decoding", [*columns, "llama.cpp, with drafts"], rows)


def features() -> str:
    interfaces, groups, rows = ("command", "python", "server"), defaultdict(list), []
    for case in read("features")["cases"]:
        is_berts = case["feature"].startswith("BERT") and case["peer"] == "CTranslate2"
        feature = "BERT, each objective" if is_berts else case["feature"]
        groups[feature, case["input"], case["peer"]].append(case)
    for labels, cases in groups.items():
        ratios = ([case[x] for case in cases if x in case] for x in interfaces)
        rows.append([*labels, *(f"{span(x, '.1f')}×" if x else "" for x in ratios)])
    return table("features", ["Feature", "Input", "Peer", *map(str.capitalize, interfaces)], rows)


def serving() -> str:
    cases, rows = read("serving")["cases"], []
    for case in cases:
        alone, one, many = (_rate(case, name) for name in ("predict", "one_task", "many_tasks"))
        cells = [f"{x:.2f} ({ratio(x, y, digits=2):.0%})" for x, y in ((one, alone), (many, one))]
        same = f"{case['same_answers']} of {case['rows']}"
        rows.append([case["backbone"], f"{alone:.2f}", *cells, same])
    columns = ["`predict`, rows/s", "Served, one task", f"Served, {cases[0]['tasks']:,} tasks"]
    return table("serving", ["Backbone", *columns, "Same text"], rows)


def tool_calls() -> str:
    text, *others = read("tool_calls")["cases"]
    plain = text["rows_per_second"]
    rates = [x["rows_per_second"] for x in others]
    row = [f"{plain:.1f}", *(f"{x:.1f} ({ratio(x, plain, digits=1):.0%})" for x in rates)]
    return table("tool_calls", ["As text, rows/s", "With `tools`", "Bound by `required`"], [row])


def adapters() -> str:
    cases, rows = read("adapters")["cases"], []
    for case in cases:
        prefix, lora = case["prefix_seconds"], case["lora_seconds"]
        steps = [f"{prefix:.2f}", f"{lora:.2f} ({ratio(lora, prefix, digits=2):.2f}×)"]
        bare, *others = (_rate(case, name) for name in ("bare", "one", "many"))
        served = [f"{x:.2f} ({ratio(x, bare, digits=2):.0%})" for x in others]
        rows.append([*case_cells(case), *steps, f"{bare:.2f}", *served])
    columns = ["Prefix's step, s", "Adapter's step, s", "Bare, rows/s", "One adapter"]
    return table("adapters", [*CASE_COLUMNS, *columns, f"{cases[0]['adapters']} adapters"], rows)


def overload() -> str:
    outcomes, rows = ("right", "wrong", "lost", "refused", "left"), []
    for case in read("overload")["cases"]:
        memory = f"{case['mb'][0]:,} to {case['mb'][-1]:,}"
        rows.append([case["backbone"], *(f"{case[name]:,}" for name in outcomes), memory])
    columns = ["Backbone", *map(str.capitalize, outcomes), "MB, first tenth to last"]
    return table("overload", columns, rows)
