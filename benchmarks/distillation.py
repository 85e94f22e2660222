"""Distillation with its defaults: how near it comes to the teacher, how fast, and what it saves."""

import argparse
import asyncio
import json
import re
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from threading import Event, Thread
from urllib.request import urlopen

import megatron_ptune
from benchmarks.cartridge_peer import CartridgePeer
from benchmarks.load import Server, ask_in_turn, serving
from benchmarks.markdown import Json
from benchmarks.recording import measured_commit, record, recorded_cases
from benchmarks.score_cells import CHAT_MODEL
from benchmarks.teacher_cases import FewShot, Passages, Row, read_rows, without_labels
from megatron_ptune.data.question_rows import QUOTATION
from megatron_ptune.data.row_storage import TeacherFacts
from megatron_ptune.data.spool import with_spooled_rows
from megatron_ptune.formats.storage.archive import read_archive, write_archive
from megatron_ptune.inference.evaluation.teacher_scores import answers_agree
from megatron_ptune.parallel.world import join_world
from megatron_ptune.training.auto.method_choice import method_overrides
from megatron_ptune.training.build import build_train_step
from megatron_ptune.training.plan.job import read_job
from megatron_ptune.training.plan.planner import open_job, plan_run
from megatron_ptune.training.target_setup import prepare_targets

_FLOAT32 = "trainer.precision=32"
_PEER_STEPS, _CLIENTS, _ROUNDS, _ROWS_IN_A_ROUND = 2, 32, 3, 128
_KL_ROWS, _SQUAD_ROWS = 256, 64
_LARGER_CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_KL_KEYS = ("kl", "kl_no_prompt", "kl_cut_text", "agreement", "gap_closed", "tokens_saved")


def few_shot(data: Path, scratch: Path, *, deep: bool) -> Json:
    case = FewShot.of(data / "clinc-domain")
    started = time.process_time()
    archive = megatron_ptune.train(case.config(scratch / "run", deep=deep))
    seconds = time.process_time() - started
    model = megatron_ptune.load(archive, [_FLOAT32])
    own, labelled = model.evaluate(without_labels(case.test[:_KL_ROWS])), model.evaluate(case.test)
    result = {key: own[key] for key in _KL_KEYS} | {"seconds": seconds, "rows": own["rows"]}
    result |= {key: labelled[key] for key in ("accuracy", "teacher_accuracy")}
    if deep:
        print(json.dumps(result), flush=True)
        result |= _peer_time(case, scratch) | _served(case, archive)
    return result


def document(data: Path, scratch: Path, *, method: str) -> Json:
    case = Passages.of(data / "squad")
    started = time.process_time()
    archive = megatron_ptune.train(case.config(scratch / "run"), method_overrides(method))
    seconds = time.process_time() - started
    stored = read_archive(archive)
    (task,) = stored.tasks.values()

    def answer_loss(context: str, *, has_prompt: bool) -> float:
        """Of the real answers, as an ordinary task's."""
        template = replace(task.spec.template, prompt_template=case.template(context))
        spec = replace(task.spec, objective="generation", options={}, template=template)
        spec = replace(spec, row_format=replace(spec.row_format, add_eos=False))
        variant = replace(task, spec=spec)
        if not has_prompt:
            tuning = task.tuning.model_copy(update={"method": "no-prompts"})
            variant = replace(variant, arrays={}, tuning=tuning)
        write_archive(scratch / "variant.ptune", replace(stored, tasks={spec.name: variant}))
        model = megatron_ptune.load(scratch / "variant.ptune", [_FLOAT32])
        return model.evaluate(case.questions, tokens_to_generate=1)["loss"]

    return {
        "virtual_tokens": task.spec.template.virtual_tokens,
        "rows": len(case.questions),
        "seconds": seconds,
        "loss": answer_loss("", has_prompt=True),
        "loss_no_context": answer_loss("", has_prompt=False),
        "loss_whole_text": answer_loss(case.text, has_prompt=False),
        "gap_closed": task.tuning.validation["val_gap_closed"],
    }


def agreement(data: Path, scratch: Path) -> Json:
    """The command's defaults on a document, beside what the teacher itself can do."""
    (path := scratch / "document.txt").write_text(Passages.of(data / "squad").text, "utf-8")
    archive = megatron_ptune.train(
        backbone=_LARGER_CHAT_MODEL, teacher_prompt_file=path, output=scratch / "run"
    )
    (task,) = read_archive(archive).tasks.values()
    written = [x["input"] for x in read_rows(archive.with_name("teacher_answers.jsonl"))]
    held_out = written[-int(task.tuning.validation["val_rows"] or 0) :]
    model = megatron_ptune.load(archive)
    return _agreements(model, [x for x in held_out if QUOTATION not in x]) | _on_squad(model, data)


def _answers(model: megatron_ptune.TunedModel, rows: list[Row]) -> list[tuple[str, TeacherFacts]]:
    """The task's own answers, each with the teacher's."""
    scored = model.score_rows(rows, None, {}, None)
    return [(x.sample or "", x.example.teacher) for x in scored if x.example.teacher]


def _agreements(model: megatron_ptune.TunedModel, rows: list[Row]) -> Json:
    """The teacher has each row's passage. With the whole text, it is a perfect student's peer."""
    by_whole_text = _answers(model, [{"question": row["question"]} for row in rows])
    agreed = []
    for row, (ours, teacher), (_, whole) in zip(
        rows, _answers(model, rows), by_whole_text, strict=True
    ):
        agrees = partial(answers_agree, teachers=teacher.answer, question=row["question"])
        if teacher.bare_answer is not None and not agrees(teacher.bare_answer):
            agreed.append((agrees(ours), agrees(whole.answer)))
    distilled, whole_text = map(fmean, zip(*agreed, strict=True))
    return {"rows": len(agreed), "distilled": distilled, "whole_text": whole_text}


def _on_squad(model: megatron_ptune.TunedModel, data: Path) -> Json:
    """How often the teacher's answer holds the real one, with its passage and without."""
    real = read_rows(data / "squad" / "test.jsonl")[:_SQUAD_ROWS]
    rows = [{"question": x["question"], "teacher_prompt": x["context"]} for x in real]
    pairs = list(zip(real, (teacher for _, teacher in _answers(model, rows)), strict=True))
    return {
        "teacher_right": fmean(x["answer"].lower() in y.answer.lower() for x, y in pairs),
        "bare_right": fmean(x["answer"].lower() in (y.bare_answer or "").lower() for x, y in pairs),
    }


def _peer_time(case: FewShot, scratch: Path) -> Json:
    """A few of its steps on our first batches, and from them the whole run's time."""
    job = read_job(with_spooled_rows(case.config(scratch / "run", deep=True), scratch))
    plan = plan_run(job, *open_job(job))
    train_step, run = build_train_step(plan, join_world(plan.placement))
    data, _ = prepare_targets(plan, train_step.runner.model, run.archive.backbone.fingerprint)
    (task,), size = plan.prompts.tasks.values(), plan.loop.batch.global_size
    peer = CartridgePeer(CHAT_MODEL, plan.tokenizer.encode(case.text), task.template.virtual_tokens)
    losses, seconds = zip(
        *(peer.step(data.batch(n * size)) for n in range(_PEER_STEPS)), strict=True
    )
    ours = json.loads((scratch / "run" / "metrics.jsonl").read_text().partition("\n")[0])
    if abs(ours["train_loss"] / losses[0] - 1) > 1e-3:
        raise SystemExit(f"The first losses differ: ours {ours['train_loss']}, PEFT {losses[0]}.")
    return {"peft_seconds": fmean(seconds) * plan.loop.schedule.total_steps}


def _served(case: FewShot, archive: Path) -> Json:
    """The text goes to the same engine as a plain prompt, with and without its prefix cache."""

    def as_text(row: Row) -> Json:
        prompt = case.text + case.question(row)
        return {"model": CHAT_MODEL, "prompt": prompt, "stop": "\n", "temperature": 0}

    def as_task(row: Row) -> Json:
        return {"model": "distilled", "fields": row, "temperature": 0}

    rows, result = without_labels(case.test), {}
    for name, body, overrides, count in (
        ("distilled", as_task, [], _ROWS_IN_A_ROUND),
        ("text", as_text, [], _ROWS_IN_A_ROUND),
        ("uncached_text", as_text, ["model.share_prefix=false"], _CLIENTS),
    ):
        with serving(archive, _FLOAT32, "model.kv_cache_tokens=32768", *overrides) as server:
            bodies = list(map(body, rows))
            asyncio.run(ask_in_turn(server, bodies[-1:], 1))
            rounds = range(_ROUNDS if count > _CLIENTS else 1)
            rates, peaks = zip(
                *(_round(server, bodies[n * count :][:count]) for n in rounds), strict=True
            )
        result[name] = {"requests_per_second": median(rates), "cache_tokens": max(peaks)}
    return {"served": result}


def _round(server: Server, bodies: list[Json]) -> tuple[float, int]:
    """Requests a second, and the most tokens of the KV cache that were seen in use."""
    used, is_over = [0], Event()

    def watch() -> None:
        while not is_over.wait(0.25):
            with urlopen(f"{server.url}/metrics") as reply:
                found = re.search(r"^ptune_kv_cache_used_tokens (\S+)", reply.read().decode(), re.M)
            used.append(round(float(found[1])) if found else 0)

    watcher, started = Thread(target=watch), time.perf_counter()
    watcher.start()
    try:
        asyncio.run(ask_in_turn(server, bodies, _CLIENTS))
    finally:
        seconds = time.perf_counter() - started
        is_over.set()
        watcher.join()
    return len(bodies) / seconds, max(used)


CASES: dict[str, Callable[[Path, Path], Json]] = {
    "deep": partial(few_shot, deep=True),
    "shallow": partial(few_shot, deep=False),
    "document": partial(document, method="prefix"),
    "document-adapter": partial(document, method="lora"),
    "agreement": agreement,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="it holds clinc-domain and squad")
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/")
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            result = {"name": name, "commit": measured_commit()} | CASES[name](
                options.data, Path(scratch)
            )
        print(json.dumps(result), flush=True)
        if options.record:
            earlier = recorded_cases("distillation")
            cases = {case["name"]: case for case in (*earlier, result)}
            record("distillation", "make bench-distil DATA=FOLDER", list(cases.values()))


if __name__ == "__main__":
    main()
