"""`predict` beside PEFT and CTranslate2: same prompt, rows, batch size, dtype and outputs."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import Any

import torch

import megatron_ptune
from benchmarks.cases import GPT2, T5, Case, case_parser, chosen_cases, gpu_name, print_row
from benchmarks.ctranslate2_peer import CTranslate2Peer
from benchmarks.peer import generate_answers, load_model, with_prompt
from benchmarks.recording import record
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.loading import read_records
from megatron_ptune.data.records import Problems
from megatron_ptune.inference.engine.requests import Request, RequestBuilder
from megatron_ptune.inference.loading.model_plan import open_tuned

_BATCH = 32  # the default of `predict`


def tuned(case: Case, scratch: Path, steps: int, *settings: str) -> Path:
    """A prompt has to be tuned, or no answer would end."""
    overrides = [f"exp_manager.explicit_log_dir={scratch}/run", f"trainer.max_steps={steps}"]
    overrides += ["exp_manager.report_rows=0", "model.global_batch_size=16"]
    overrides += ["trainer.precision=null"]
    return megatron_ptune.train(case.config(), [*overrides, *settings], restart=True)


def predictors(case: Case, archive: Path, data: Path) -> dict[str, Callable[[], list[str]]]:
    """Each goes from the file to the texts."""
    plan, ours = open_tuned(archive, []), megatron_ptune.load(archive, ["trainer.precision=32"])
    (task,) = plan.tasks.values()
    builder = RequestBuilder(task, {}, plan.backbone, plan.tokenizer)
    prompt, device = (
        torch.tensor(plan.prompts[task.name]["embeddings"]),
        ours.predictor.world.device,
    )
    peft, _ = with_prompt(load_model(case.backbone).to(device), prompt)
    converted = data.with_name(f"ctranslate2-{case}")
    ctranslate2, ctranslate2_int8 = (
        CTranslate2Peer(case.backbone, prompt, device, converted, x) for x in ("float32", "int8")
    )
    # CTranslate2's int8 rounds its inputs too. A GPU has no integer products of ours.
    int8 = ["model.quantization=int8", f"model.integer_products={device.type == 'cpu'}"]
    ours_int8 = megatron_ptune.load(archive, int8)

    def requests() -> list[Request]:
        records = read_records(FileSource(str(data)), builder.encoder.input_fields, Problems())
        return list(map(builder.for_row, records))

    def predict(model: megatron_ptune.TunedModel) -> list[str]:
        output = data.with_name("predictions.jsonl")
        model.predictor.runner.shrink()  # or it would have the last round's keys and answers
        model.predict(data, output, max_batch_size=case.batch)
        return [json.loads(line)["prediction"] for line in output.read_text("utf-8").splitlines()]

    return {
        "ours": lambda: predict(ours),
        "peft": lambda: generate_answers(peft, requests(), plan.tokenizer, case.batch),
        "ctranslate2": lambda: ctranslate2.answers(requests(), case.batch),
        "ours_int8": lambda: predict(ours_int8),
        "ctranslate2_int8": lambda: ctranslate2_int8.answers(requests(), case.batch),
    }


def compare(case: Case, scratch: Path, rows: int, tuning_steps: int, rounds: int) -> dict[str, Any]:
    data = scratch / "test.jsonl"
    with (case.data / "test.jsonl").open(encoding="utf-8") as file:
        data.write_text("".join(islice(file, rows)), encoding="utf-8")
    contenders = predictors(case, tuned(case, scratch, tuning_steps), data)
    seconds, texts = defaultdict(list), {}
    for _, (name, predict) in product(range(rounds), contenders.items()):
        started = time.perf_counter()
        texts[name] = predict()
        seconds[name].append(time.perf_counter() - started)
    count = len(texts["ours"])
    rates = {f"{name}_rows_per_second": round(count / median(x), 2) for name, x in seconds.items()}
    exact = (answers for name, answers in texts.items() if not name.endswith("int8"))
    same = sum(len(set(answers)) == 1 for answers in zip(*exact, strict=True))
    print_row(case, *rates.values(), f"{same} of {count}")
    return case.labels() | {"rows": count, "same_answers": same} | rates


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1000, help="the most to take from test.jsonl")
    parser.add_argument("--tuning-steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    names = product((GPT2, T5), ("clinc-domain", "e2e"))
    standard = [Case(backbone, options.data / data, _BATCH) for backbone, data in names]
    print_row(
        "Case", "Ours, rows/s", "PEFT", "CTranslate2", "Ours, int8", "CTranslate2, int8", "Same"
    )
    print_row(*["---"] * 7)
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            compare(case, Path(scratch), options.rows, options.tuning_steps, options.rounds)
            for case in chosen_cases(options, standard, Path(scratch))
        ]
    if options.record:
        flags = f"--rows {options.rows} --tuning-steps {options.tuning_steps}"
        flags += f" --rounds {options.rounds}"
        record("prediction", f'make bench-predict DATA=FOLDER ARGS="{flags}"', results, gpu_name())


if __name__ == "__main__":
    main()
