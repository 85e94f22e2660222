"""`predict` beside PEFT's batched `generate`: same prompt, rows, batch size, dtype and outputs."""

import json
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch

import megatron_ptune
from benchmarks.cases import GPT2, T5, Case, case_parser, chosen_cases, gpu_name, print_row
from benchmarks.limit import has_fast_bf16
from benchmarks.peer import generate_answers, load_model, with_prompt
from benchmarks.recording import record
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.loading import read_records
from megatron_ptune.data.records import Problems
from megatron_ptune.inference.requests import RequestBuilder
from megatron_ptune.parallel.connection import choose_device
from megatron_ptune.planning.model_plan import open_tuned


class PeftPredictor:
    def __init__(self, archive: Path, batch: int, device: torch.device) -> None:
        plan = open_tuned(archive, [])
        (task,) = plan.tasks.values()
        self._tokenizer, self._batch = plan.tokenizer, batch
        self._builder = RequestBuilder(task, {}, plan.backbone, plan.tokenizer)
        prompt = torch.tensor(plan.prompts[task.name]["embeddings"])
        self._model, _ = with_prompt(load_model(plan.backbone.folder.name).to(device), prompt)

    def predict(self, data: Path) -> list[str]:
        records = read_records(
            FileSource(str(data)), self._builder.encoder.input_fields, Problems()
        )
        requests = list(map(self._builder.for_row, records))
        return generate_answers(self._model, requests, self._tokenizer, self._batch)


def compare(case: Case, scratch: Path, rows: int, tuning_steps: int, rounds: int) -> dict[str, Any]:
    # A prompt has to be tuned, or no answer would end.
    overrides = [f"exp_manager.explicit_log_dir={scratch}/run", f"trainer.max_steps={tuning_steps}"]
    overrides += ["trainer.precision=bf16"] if has_fast_bf16(choose_device("auto")) else []
    archive = megatron_ptune.train(case.config(), overrides, restart=True)
    data, output = scratch / "test.jsonl", scratch / "predictions.jsonl"
    with (case.data / "test.jsonl").open(encoding="utf-8") as file:
        data.write_text("".join(islice(file, rows)), encoding="utf-8")
    ours = megatron_ptune.load(archive, ["trainer.precision=32"])
    peft = PeftPredictor(archive, case.batch, ours.predictor.world.device)

    our_seconds, peft_seconds = [], []
    for _ in range(rounds):
        started = time.perf_counter()
        count = ours.predict(data, output, max_batch_size=case.batch)
        our_seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
        expected = peft.predict(data)
        peft_seconds.append(time.perf_counter() - started)
    texts = [json.loads(line)["prediction"] for line in output.read_text("utf-8").splitlines()]
    our_rate, peft_rate = count / median(our_seconds), count / median(peft_seconds)
    same = sum(text == other for text, other in zip(texts, expected, strict=True))
    lead = f"{our_rate / peft_rate:.1f}×"
    print_row(case, f"{our_rate:.1f}", f"{peft_rate:.1f}", lead, f"{same} of {count}")
    return case.labels() | {
        "rows": count,
        "same_answers": same,
        "ours_rows_per_second": round(our_rate, 2),
        "peft_rows_per_second": round(peft_rate, 2),
    }


def main() -> None:
    parser = case_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1000, help="the most to take from test.jsonl")
    parser.add_argument("--tuning-steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    standard = [Case(b, options.data / d) for b in (GPT2, T5) for d in ("clinc-domain", "e2e")]
    print_row("Case", "Ours, rows/s", "PEFT, rows/s", "Speed-up", "Same output")
    print_row(*["---"] * 5)
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            compare(case, Path(scratch), options.rows, options.tuning_steps, options.rounds)
            for case in chosen_cases(options, standard, Path(scratch))
        ]
    if options.record:
        flags = f"--rows {options.rows} --tuning-steps {options.tuning_steps}"
        record("prediction", f'make bench-predict DATA=FOLDER ARGS="{flags}"', results, gpu_name())


if __name__ == "__main__":
    main()
