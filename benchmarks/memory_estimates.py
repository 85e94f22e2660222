"""`ptune check`'s estimates for backbones that need several GPUs. No weight is read."""

from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.cases import print_row
from benchmarks.gpu.grid import RowSize
from benchmarks.gpu.random_inputs import VIRTUAL_TOKENS, RandomBackbone, random_case
from benchmarks.gpu.shapes import LARGE_SHAPES, LLAMA_70B, T5_11B
from benchmarks.markdown import Json
from megatron_ptune.training.check.memory import estimate_memory
from megatron_ptune.training.plan.job import read_job
from megatron_ptune.training.plan.planner import open_job, plan_run

_ROWS = RowSize(500, batch=64, spread=0.1)
_RECOMPUTED = "activations_checkpoint_granularity: full"
_CASES = (
    (T5_11B, 1, 1, None),
    (T5_11B, 1, 1, _RECOMPUTED),
    (T5_11B, 2, 1, None),
    (LLAMA_70B, 4, 1, None),
    (LLAMA_70B, 4, 1, "sequence_parallel: true"),
    (LLAMA_70B, 2, 2, _RECOMPUTED),
)


def report_estimates(scratch: Path) -> list[Json]:
    """Returns the fullest rank's memory in bf16, with the default microbatch."""
    results = []
    for number, (name, tensor, pipeline, setting) in enumerate(_CASES):
        backbone = RandomBackbone(scratch / str(number), LARGE_SHAPES[name], torch.device("meta"))
        overrides = [
            "trainer.precision=bf16",
            f"model.tensor_model_parallel_size={tensor}",
            f"model.pipeline_model_parallel_size={pipeline}",
            *([f"model.{setting.replace(': ', '=')}"] if setting else []),
        ]
        job = read_job(random_case(backbone, _ROWS, 1, VIRTUAL_TOKENS).config(), overrides)
        opened, placement = open_job(job, tensor * pipeline)
        plan = plan_run(job, replace(opened, pretrained=backbone), placement)
        fullest = max(
            estimate_memory(plan, 2, on_gpu=True), key=lambda x: x.weights + x.activations
        )
        splits = [f"{x}={size}" for x, size in (("TP", tensor), ("PP", pipeline)) if size > 1]
        results.append(
            {
                "backbone": name,
                "layout": ", ".join(splits) or "1 GPU",
                "setting": setting,
                "weights_gb": round(fullest.weights / 1e9),
                "activations_gb": round(fullest.activations / 1e9),
            }
        )
        print_row(*results[-1].values())
    return results
