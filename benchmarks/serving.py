"""`ptune serve` beside `predict`, with one deep prompt and with many; or under overload."""

import asyncio
import json
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median
from threading import Event, Thread
from typing import Any

import psutil

import megatron_ptune
from benchmarks.cases import GPT2, T5, Case, case_parser, chosen_cases, gpu_name
from benchmarks.load import Body, Server, ask_at_rate, ask_in_turn, serving
from benchmarks.prediction import tuned
from benchmarks.recording import record
from megatron_ptune.formats.storage.archive import read_archive, write_archive

_CLIENTS, _QUEUE = 32, 64
_WARM_PASSES = 4  # an overload repeats its rows, whose answers the server soon drafts
_FLOAT32 = "trainer.precision=32"

Rows = Sequence[dict[str, Any]]


def copy_task(archive: Path, folder: Path, copies: int, per_file: int = 100) -> list[str]:
    """All give the same answers, so the work is the same. The server cannot tell."""
    stored, names = read_archive(archive), [f"task-{number}" for number in range(copies)]
    (task,) = stored.tasks.values()
    folder.mkdir()
    for start in range(0, copies, per_file):
        own = names[start : start + per_file]
        tasks = {name: replace(task, spec=replace(task.spec, name=name)) for name in own}
        write_archive(folder / f"{start}.ptune", replace(stored, tasks=tasks))
    return names


def bodies(rows: Rows, tasks: Sequence[str], first: int = 0) -> list[Body]:
    return [{"model": tasks[n % len(tasks)], "fields": row} for n, row in enumerate(rows, first)]


def distinct_inputs(case: Case, count: int) -> Rows:
    """A row that came twice would be found in the cache."""
    with (case.data / "training.jsonl").open(encoding="utf-8") as file:
        inputs = (tuple(json.loads(line).items())[:-1] for line in file)
        rows = list(map(dict, islice(dict.fromkeys(inputs), count)))
    if len(rows) < count:
        raise SystemExit(f"{case.data} has only {len(rows)} different rows. Lower --rows.")
    return [{key: x for key, x in row.items() if key != "taskname"} for row in rows]


def predictor(archive: Path) -> Callable[[Rows], list[str]]:
    model = megatron_ptune.load(archive, [_FLOAT32])
    data, output = archive.with_name("rows.jsonl"), archive.with_name("predictions.jsonl")

    def predict(rows: Rows) -> list[str]:
        data.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        model.predict(data, output, max_batch_size=_CLIENTS)
        return [json.loads(line)["prediction"] for line in output.read_text("utf-8").splitlines()]

    return predict


def throughput(case: Case, archive: Path, options: Namespace) -> dict[str, Any]:
    """The three take turns, with new rows in each round. A short first round warms them up."""
    one, many = archive.with_name("one"), archive.with_name("many")
    names = copy_task(archive, many, options.tasks)
    copy_task(archive, one, 1)
    rows = distinct_inputs(case, options.rounds * options.rows + _CLIENTS)
    rates, same = defaultdict(list), 0
    with (
        serving("--prompt-dir", one, _FLOAT32, *options.set) as with_one,
        serving("--prompt-dir", many, _FLOAT32, *options.set) as with_many,
    ):
        contenders: dict[str, Callable[[Rows], list[str]]] = {
            "predict": predictor(archive),
            "one_task": lambda x: _ask(with_one, bodies(x, names[:1])),
            "many_tasks": lambda x: _ask(with_many, bodies(x, names, rows.index(x[0]))),
        }
        for answer in contenders.values():
            answer(rows[:_CLIENTS])
        for start in range(_CLIENTS, len(rows), options.rows):
            texts = []
            for name, answer in contenders.items():
                started = time.perf_counter()
                texts.append(answer(rows[start : start + options.rows]))
                rates[name].append(options.rows / (time.perf_counter() - started))
            same += sum(len(set(answers)) == 1 for answers in zip(*texts, strict=True))
    counts = {"tasks": options.tasks, "rows": len(rows) - _CLIENTS, "same_answers": same}
    return counts | {f"{name}_rows_per_second": round(median(x), 2) for name, x in rates.items()}


def overload(case: Case, archive: Path, options: Namespace) -> dict[str, Any]:
    """At twice the rate that the server has just shown."""
    folder, rows = archive.with_name("many"), distinct_inputs(case, options.rows)
    asked = bodies(rows, copy_task(archive, folder, options.tasks))
    questions = list(zip(asked, predictor(archive)(rows), strict=True))
    megabytes, is_over = [], Event()
    with serving("--prompt-dir", folder, f"--max-queue={_QUEUE}", _FLOAT32, *options.set) as server:
        for _ in range(_WARM_PASSES):
            _ask(server, asked)
        started = time.perf_counter()
        _ask(server, asked)
        capacity = len(rows) / (time.perf_counter() - started)

        def note_memory() -> None:
            while not is_over.wait(options.overload / 10):
                megabytes.append(round(psutil.Process(server.pid).memory_info().rss / 1e6))

        Thread(target=note_memory, daemon=True).start()
        outcomes = asyncio.run(ask_at_rate(server, questions, 2 * capacity, options.overload))
        is_over.set()
    counts = {name: outcomes[name] for name in ("right", "wrong", "lost", "refused", "left")}
    return {"seconds": options.overload, "capacity": round(capacity, 2), "mb": megabytes} | counts


def _ask(server: Server, asked: Sequence[Body]) -> list[str]:
    return asyncio.run(ask_in_turn(server, asked, _CLIENTS))


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--rows", type=int, default=200, help="in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--tuning-steps", type=int, default=30)
    parser.add_argument("--overload", type=int, metavar="SECONDS", help="measure that instead")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="of the servers")
    options = parser.parse_args()
    standard = [Case(backbone, options.data / "e2e") for backbone in (T5, GPT2)]
    name, measure, flags = "serving", throughput, f"--rows {options.rows} --rounds {options.rounds}"
    if options.overload:
        name, measure, standard = "overload", overload, standard[:1]
        flags = f"--rows {options.rows} --overload {options.overload}"
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for number, shallow in enumerate(chosen_cases(options, standard, Path(scratch))):
            case = replace(shallow, deep=True)
            archive = tuned(case, Path(scratch, str(number)), options.tuning_steps)
            results.append(case.labels() | measure(case, archive, options))
            print(json.dumps(results[-1]), flush=True)
    if options.record:
        flags += f" --tasks {options.tasks} --tuning-steps {options.tuning_steps}"
        flags += " ".join([" --set", *options.set]) if options.set else ""
        record(name, f'make bench-serve DATA=FOLDER ARGS="{flags}"', results, gpu_name())


if __name__ == "__main__":
    main()
