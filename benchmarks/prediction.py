"""`predict` beside PEFT's batched `generate`: same prompt, rows, batch size, dtype and outputs."""

import json
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import torch

import megatron_ptune
from benchmarks.cases import GPT2, T5, Case, case_parser, chosen_cases, print_row
from benchmarks.limit import has_fast_bf16
from benchmarks.peer import generate_answers, load_model, with_prompt
from megatron_ptune.data.readers import read_records
from megatron_ptune.data.records import Problems
from megatron_ptune.inference.requests import RequestMaker
from megatron_ptune.parallel.world import choose_device
from megatron_ptune.planning.model_plan import open_tuned
from megatron_ptune.tokenization.tokenizer import Tokenizer


class PeftPredictor:
    def __init__(self, archive: Path, batch: int, device: torch.device) -> None:
        source = open_tuned(archive, [])
        model, (self._task,) = source.config.model, source.prompts
        assert source.tokenizer is not None
        self._tokenizer: Tokenizer = source.tokenizer
        self._maker = RequestMaker(
            model, model.inference, source.backbone, self._tokenizer, source.depths
        )
        prompt = torch.tensor(source.prompts[self._task]["embeddings"])
        self._model, _ = with_prompt(load_model(model.language_model_path).to(device), prompt)
        self._batch = batch

    def predict(self, data: Path) -> list[str]:
        records = read_records(str(data), self._maker.input_fields, Problems())
        requests = [self._maker.for_task(record, self._task) for record in records]
        return generate_answers(self._model, requests, self._tokenizer, self._batch)


def race(case: Case, scratch: Path, rows: int, tuning_steps: int, rounds: int) -> None:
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
        for case in chosen_cases(options, standard, Path(scratch)):
            race(case, Path(scratch), options.rows, options.tuning_steps, options.rounds)


if __name__ == "__main__":
    main()
