"""An archive gives the same answers on every layout."""

import shutil
from functools import cache
from itertools import product

import pytest
from safetensors.torch import load_file, save_file

from megatron_ptune import load
from tests.support.models import VOCAB_SIZE
from tests.support.parity import FLOAT32, TWO_RANKS, Call, assert_same_scores, read_result
from tests.support.processes import PTUNE, run, torchrun
from tests.support.runs import records, write_rows
from tests.support.suites import nightly_except

ROWS = records(41, ["kind", "echo"])
OPTIONS = {
    "greedy": {"max_batch_size": 1, "tokens_to_generate": 2},
    "overlapped": {"max_batch_size": 5, "inference_batch_times_seqlen_threshold": 4},
    "sampled": {"temperature": 2, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.3},
    "beams": {"num_beams": 3, "inference_batch_times_seqlen_threshold": 8},
    "drafted": {
        "regex": "[a-z]{2}: the old pear [a-z ]+",
        "inference_batch_times_seqlen_threshold": 8,
    },
}
CHOICES = ["model.task_templates.0.choices=[fruit, animal, tool]"]
MODELS = ["gpt2", "flan-t5", "deep-t5", "deep-qwen2-3to1", "deep-qwen3-moe", "deep-qwen3_5"]
MODELS += ["deep-any-gemma4_text", "deep-any-gpt_oss"]


@pytest.fixture(scope="module")
def gloomy(tiny, tmp_path_factory):
    """A backbone whose real logits are all negative, so that a padding id's zero would win."""
    folder = shutil.copytree(tiny("gpt2"), tmp_path_factory.mktemp("gloomy") / "backbone")
    weights = load_file(folder / "model.safetensors")
    weights["transformer.wte.weight"][:, 0] = -1
    weights["transformer.ln_f.bias"][0] = 50
    save_file(weights, folder / "model.safetensors")
    return [f"model.language_model_path={folder}"]


@pytest.fixture(scope="module")
def call_of(tuned, tmp_path_factory):
    """`call_of(model, name)` generates with those of OPTIONS, or else evaluates."""
    data = write_rows(tmp_path_factory.mktemp("inference") / "rows.jsonl", ROWS[:5])

    def call_of(model, name):
        if name == "evaluate":
            return Call("evaluate", str(tuned(model)), CHOICES, data)
        # One at a time, all the rows make more than one exchange between replicas.
        rows = ROWS if (model, name) == ("gpt2", "greedy") else ROWS[:11]
        return Call("generate", str(tuned(model)), [], rows, OPTIONS[name])

    return cache(call_of)


@pytest.fixture
def results(world, tmp_path):
    """`results(call, layout)` are its results in one process and on two ranks."""

    def results(call, layout, **flags):
        world(2).run(call.job(layout, tmp_path / "result") | flags)
        return call.in_one_process, read_result(tmp_path / "result")

    return results


@pytest.mark.parametrize(
    ("model", "options", "layout"),
    nightly_except(
        product(MODELS, OPTIONS, TWO_RANKS),
        ("gpt2", "greedy", "dp"),
        ("deep-t5", "overlapped", "pp"),
        ("deep-qwen2-3to1", "sampled", "tp"),
        ("deep-qwen3-moe", "greedy", "tp"),
        ("deep-qwen3_5", "beams", "pp"),
        ("flan-t5", "beams", "tp"),
        ("gpt2", "drafted", "pp"),
        ("deep-any-gemma4_text", "beams", "tp"),
    ),
)
def test_generation_equals_one_process(results, call_of, model, options, layout):
    alone, split = results(call_of(model, options), layout)
    assert split == alone


@pytest.mark.parametrize(
    ("model", "layout"),
    nightly_except(
        product(MODELS, TWO_RANKS), ("gpt2", "dp"), ("deep-t5", "pp"), ("deep-qwen3_5", "tp")
    ),
)
def test_evaluation_equals_one_process(results, call_of, model, layout):
    alone, split = results(call_of(model, "evaluate"), layout)
    assert_same_scores(split, alone)


def test_tp_ranks_all_take_the_first_ones_token(results, call_of):
    alone, split = results(call_of("gpt2", "sampled"), "tp", samples_otherwise=True)
    assert split == alone


def test_the_best_token_may_be_in_either_shard_and_is_never_padding(results, gloomy):
    alone, split = results(Call("generate", None, gloomy, [row["text"] for row in ROWS[:8]]), "tp")
    assert split == alone
    tokens = [token for result in split for token in result["tokens"]]
    assert min(tokens) < VOCAB_SIZE // 2 < max(tokens) < VOCAB_SIZE


COMMANDS = {
    "pp": [*torchrun(2), "launch/predict.py"],
    "dp": [*PTUNE, "predict", "trainer.devices=2"],
}


@pytest.mark.parametrize("layout", nightly_except(COMMANDS, "dp"))
def test_the_launch_script_and_trainer_devices_write_the_same_file(tuned, tmp_path, layout):
    data, archive = write_rows(tmp_path / "rows.jsonl", ROWS), str(tuned("flan-t5"))
    load(archive, FLOAT32).predict(data, tmp_path / "alone.txt")
    output, settings = tmp_path / "split.txt", [*FLOAT32, *TWO_RANKS[layout]]
    result = run([*COMMANDS[layout], archive, data, "--output", output, *settings])
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("wrote 41 lines") == 1
    assert output.read_bytes() == (tmp_path / "alone.txt").read_bytes()
