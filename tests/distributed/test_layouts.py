"""A short run at a low rate under torchrun equals that in one process, within rounding."""

import pytest

from tests.support.any_decoder import NAMED
from tests.support.models import VARIANTS
from tests.support.parity import Case, assert_same_run
from tests.support.suites import nightly_except

LAYOUTS = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 3, 1), (2, 2, 1)]
# Each two values of the model, the method, the layout and the microbatch size meet in a case.
PAIRWISE = [
    ("gpt2", "table", (1, 1, 1), 1),
    ("flan-t5", "tpmlp", (1, 1, 1), 4),
    ("gpt2", "table", (2, 1, 1), 4),
    ("flan-t5", "tpmlp", (2, 1, 1), 1),
    ("gpt2", "tpmlp", (1, 2, 1), 1),
    ("flan-t5", "table", (1, 2, 1), 4),
    ("gpt2", "tpmlp", (1, 1, 2), 4),
    ("flan-t5", "table", (1, 1, 2), 1),
    ("gpt2", "table", (1, 3, 1), 4),
    ("flan-t5", "tpmlp", (1, 3, 1), 1),
    ("gpt2", "tpmlp", (2, 2, 1), 1),
    ("flan-t5", "table", (2, 2, 1), 4),
]
PAIRWISE_CASES = [Case(*values, {"micro_batch_size": micro}) for *values, micro in PAIRWISE]
SEQUENCE_PARALLEL = {"sequence_parallel": True, "validation_metric": "token_f1"}
ADAPTER_CASES = [
    Case("flan-t5", "lora", (2, 2, 1), SEQUENCE_PARALLEL),
    Case(
        "sharp-qwen2-3to1", "deep-lora", (2, 1, 1), {"activations_checkpoint_granularity": "full"}
    ),
    Case("gpt2", "lora", (1, 2, 2), {"micro_batch_size": 2}),
    Case("qwen3_5", "lora", (2, 1, 1)),
    Case("llama3", "lora-passages", (2, 1, 2), {"sequence_parallel": True}),
]
FEEDBACK_CASES = [
    Case("flan-t5", "lora-pairs", (2, 2, 1), {"sequence_parallel": True}),
    Case("llama3", "deep-marks", (1, 2, 2), {"micro_batch_size": 2}),
    Case("llama3", "lora-reward", (2, 1, 2)),
    Case("flan-t5", "lora-reward", (1, 2, 2), {"micro_batch_size": 1}),
]
GENERIC_CASES = [
    Case("any-gemma4_text", "table", (2, 2, 1)),
    Case("any-gpt_oss", "deep-lora", (2, 2, 1)),
    Case("any-deepseek_v3", "deep-lora", (2, 2, 1), {"activations_checkpoint_granularity": "full"}),
]
CASES = [
    *GENERIC_CASES,
    *(
        Case(f"any-{model}", method, layout)
        for model in NAMED
        for method, layout in (("deep-lora", (2, 1, 1)), ("tpmlp", (2, 2, 1)), ("lora", (1, 2, 1)))
    ),
    *(Case("any-olmo3", x, (2, 2, 1)) for x in ("lora-pairs", "lora-reward", "deep-taught")),
    Case("any-gemma4_text", "lora-passages", (2, 2, 1)),
    Case("any-glm4_moe", "deep-lora", (4, 1, 1)),
    *PAIRWISE_CASES,
    *ADAPTER_CASES,
    *FEEDBACK_CASES,
    Case("qwen3_5", "lora-pairs", (1, 1, 2)),
    Case("qwen3_5", "lora-reward", (2, 2, 1)),
    Case("flan-t5", "deep-marks", (2, 1, 1)),
    *(Case(model, "lora", (2, 2, 1)) for model in ("llama2", "neox", "qwen3_5-moe", "bert")),
    Case("qwen3-6to2", "lora", (4, 1, 1), SEQUENCE_PARALLEL),
    Case("gpt2", "lora-taught", (2, 2, 1)),
    Case("qwen3_5", "lora-passages", (1, 2, 2), {"micro_batch_size": 2}),
    *(Case(model, "table", (2, 2, 1)) for model in ("llama2", "llama3", "mistral", "qwen3", "t5")),
    *(
        Case(model, "deep", layout, {"micro_batch_size": 2})
        for layout in LAYOUTS[1:]
        for model in ("mistral", "flan-t5")
    ),
    Case("flan-t5", "deep", (2, 2, 1), {"activations_checkpoint_granularity": "full"}),
    *(
        Case(model, method, layout, {"sequence_parallel": True, "validation_metric": "token_f1"})
        for layout in ((2, 1, 1), (2, 2, 1))
        for model, method in (("gpt2", "tpmlp"), ("qwen3", "deep"), ("flan-t5", "table"))
    ),
    *(Case("qwen2-3to1", method, (2, 1, 1)) for method in ("table", "deep", "deep-muon")),
    *(Case(model, "table", (2, 2, 1)) for model in VARIANTS),
    *(
        Case(model, "deep", (2, 2, 1), {"sequence_parallel": True})
        for model in ("gemma2", "neox", "qwen3-moe", "qwen3_5", "qwen3_5-moe", "modernbert")
    ),
    Case("qwen3_5", "deep-muon", (2, 1, 1)),
    Case("qwen3_5", "deep", (1, 4, 1)),
    Case("qwen3-6to2", "deep", (4, 1, 1), {"sequence_parallel": True}),
    Case("qwen2-3to1", "deep", (2, 2, 1)),
    Case("gpt_rope_tp2.nemo", "table", (4, 1, 1)),
    Case("t5_absolute.nemo", "table", (2, 2, 1)),
    Case("t5_relative.nemo", "deep", (1, 3, 1)),
    *(Case("bert", "table", layout, {"micro_batch_size": 2}) for layout in LAYOUTS),
    Case("roberta", "deep", (2, 2, 1), {"sequence_parallel": True}),
    *(Case("qwen3", x, layout) for x in ("chat", "deep-chat") for layout in ((1, 1, 2), (2, 2, 1))),
    *(Case("gpt2", "taught", layout, {"micro_batch_size": 2}) for layout in LAYOUTS[1:]),
    *(Case("flan-t5", "deep-taught", layout) for layout in ((1, 1, 2), (2, 2, 1))),
    Case("qwen2-3to1", "deep-taught", (2, 1, 1), {"sequence_parallel": True}),
    Case("qwen3_5", "deep-taught", (2, 2, 1)),
    Case("gpt2", "speech", (2, 2, 1)),
    Case("flan-t5", "speech", (1, 1, 3)),
    Case("gpt2", "adafactor", (2, 2, 1)),
    *(Case(x, method, (2, 2, 1)) for x in ("gpt2", "flan-t5") for method in ("muon", "deep-muon")),
    Case("gpt2", "lstm", (2, 2, 1)),
    Case("flan-t5", "no-prompts", (2, 2, 1)),
    Case("flan-t5", "tpmlp", (2, 2, 1), {"activations_checkpoint_granularity": "full"}),
    Case("gpt2", "tpmlp", (4, 1, 1)),
    Case("gpt2", "tpmlp", (2, 1, 2)),
    Case("flan-t5", "ramp", (1, 2, 2)),
    Case("flan-t5", "table", (1, 4, 1)),
    Case("gpt2", "ramp", (1, 1, 3), {"data_parallel_size": "auto"}),
    Case("flan-t5", "table", (1, 3, 1), {"pipeline_model_parallel_split_rank": 1}),
    Case("flan-t5", "table", (1, 3, 1), {"pipeline_model_parallel_split_rank": 2}),
]
# One for each kind of backbone, method and objective. The others run nightly.
ON_EVERY_CHANGE = [
    *(case for case in PAIRWISE_CASES if case.ranks == 2),
    *GENERIC_CASES,
    *ADAPTER_CASES,
    *FEEDBACK_CASES,
    Case("mistral", "deep", (1, 2, 1), {"micro_batch_size": 2}),
    Case("flan-t5", "deep", (2, 2, 1), {"activations_checkpoint_granularity": "full"}),
    Case("qwen3", "deep", (2, 1, 1), {"sequence_parallel": True, "validation_metric": "token_f1"}),
    Case("qwen2-3to1", "deep-muon", (2, 1, 1)),
    Case("qwen3_5-moe", "deep", (2, 2, 1), {"sequence_parallel": True}),
    Case("bert", "table", (1, 2, 1), {"micro_batch_size": 2}),
    Case("qwen3", "chat", (1, 1, 2)),
    Case("gpt2", "taught", (1, 2, 1), {"micro_batch_size": 2}),
    Case("gpt2", "speech", (2, 2, 1)),
    Case("flan-t5", "ramp", (1, 2, 2)),
]


def is_resumed(case):
    """So that a machine with two GPUs tests resuming too."""
    return (case.ranks, case.method) in (
        (2, "deep"),
        (2, "deep-lora"),
        (2, "deep-taught"),
        (3, "speech"),
        (4, "lora-passages"),
        (4, "lora-reward"),
    ) or case.model == "bert"


@pytest.mark.parametrize("case", nightly_except(CASES, *ON_EVERY_CHANGE), ids=str)
def test_a_layout_gives_the_unsharded_answer(case, world, case_config, unsharded):
    config = case_config(case)
    if is_resumed(case):
        world(case.ranks).run(config | {"stop_after": 3})
    world(case.ranks).run(config)
    assert_same_run(config, unsharded(case))
