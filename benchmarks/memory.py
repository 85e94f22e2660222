"""A step's peak memory, beside `ptune check`'s estimate and PEFT's. Each has its own process."""

import ctypes
import multiprocessing
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.cases import GPT2, SMOL, T5, Case, print_row
from benchmarks.contenders import Contender, Ours, Peft
from benchmarks.markdown import Json
from benchmarks.random_backbone import write_llama
from benchmarks.standard_cases import write_long_rows
from megatron_ptune.training.check.memory import estimate_memory

_STEPS = 3
_LONGEST_ROW = 16_000


def memory_cases(data: Path, scratch: Path) -> list[Case]:
    clinc, squad, long = data / "clinc-domain", data / "squad", scratch / f"squad-{_LONGEST_ROW}"
    write_long_rows(squad, long, _LONGEST_ROW)
    tiny = str(write_llama(scratch / "tiny-llama", layers=2, width=64, data=squad))
    long_prompt = Case(SMOL, clinc, batch=8, virtual_tokens=2000, deep=True)
    return [
        Case(GPT2, squad, batch=8),
        Case(GPT2, clinc),
        Case(GPT2, clinc, batch=160),
        Case(T5, squad, batch=8),
        long_prompt,
        replace(long_prompt, batch=64),
        Case(tiny, long, batch=1, max_length=_LONGEST_ROW),
    ]


def report_memory(cases: Sequence[Case]) -> list[Json]:
    """PEFT runs the first case alone."""
    print()
    print_row("Case", "Peak above the weights, MB", "Estimate", "PEFT")
    print_row(*["---"] * 4)
    results: list[Json] = []
    for case in cases:
        plan = case.plan(*_settings(case))
        estimate = estimate_memory(plan, 4, on_gpu=torch.cuda.is_available())[0].activations
        sizes = {"ours_mb": _in_own_process(case, "ours"), "estimate_mb": estimate}
        if not results:
            sizes["peft_mb"] = _in_own_process(case, "PEFT")
        figures = {key: round(size / 1e6) for key, size in sizes.items()}
        print_row(case, *figures.values())
        results.append(case.labels() | {"deep": case.deep} | figures)
    return results


def _settings(case: Case) -> list[str]:
    """The whole batch is one microbatch, and the weights are held once."""
    steps = f"trainer.max_steps={_STEPS}"
    return [f"model.micro_batch_size={case.batch}", "model.matmul=torch", steps]


def _in_own_process(case: Case, side: str) -> int:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure_memory, (case, side))


def _measure_memory(case: Case, side: str) -> int:
    contender: Contender
    if side == "ours":
        contender = Ours(case, *_settings(case))
        plan = contender.plan
    else:
        plan = case.plan()
        prompt = torch.ones(case.virtual_tokens, plan.backbone.architecture.hidden_size)
        prompt = prompt.cuda() if torch.cuda.is_available() else prompt
        contender = Peft(case.backbone, prompt, answers_only=True)
    on_gpu = contender.parameters[0].is_cuda
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or what loading left spare would hide the steps' use
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = torch.cuda.memory_allocated() if on_gpu else _process_bytes("RssAnon")
    for step in range(_STEPS):
        contender.timed_step(plan.data.batch(step * case.batch))
    if on_gpu:
        return torch.cuda.max_memory_allocated() - before
    # Weights that are mapped from their file become resident when first read, and are not counted.
    return _process_bytes("VmHWM") - _process_bytes("RssFile") - before


def _process_bytes(key: str) -> int:
    (kilobytes,) = re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
