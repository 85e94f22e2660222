"""A real process's peak resident set on a large random model, less that on a tiny one."""

import sys

import pytest
import torch

from megatron_ptune import train
from tests.support.models import edit_config, edit_weights, write_model
from tests.support.processes import run
from tests.support.runs import make_config

HIDDEN, INNER, LAYERS = 1024, 4096, 8
EXPORT = "from megatron_ptune.cli import main; main(sys.argv[1:])"
LOAD = "from megatron_ptune import load; load(None, sys.argv[2:], backbone=sys.argv[1])"
REPORT = "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read()))"


@pytest.fixture(scope="module")
def backbones(tiny, tmp_path_factory):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
    return write_model(tmp_path_factory.mktemp("large"), "llama3", **sizes), tiny("llama3")


def peak_bytes(code, *arguments):
    result = run([sys.executable, "-c", f"{REPORT}; {code}", *arguments])
    assert result.returncode == 0, result.stderr
    return 1024 * int(result.stdout.partition("VmHWM:")[2].split()[0])


def size_of(backbone):
    return (backbone / "model.safetensors").stat().st_size


@pytest.mark.nightly
def test_an_export_streams_the_weights(backbones, tmp_path):
    peaks, changes = [], {"trainer.max_steps": 1, "model.data.validation_ds": []}
    for backbone in backbones:
        archive = train(make_config(folder := tmp_path / backbone.name, backbone, changes))
        peaks.append(
            peak_bytes(EXPORT, "export", archive, "--format", "hf", "--output", folder / "hf")
        )
    assert peaks[0] - peaks[1] < size_of(backbones[0]) / 4


@pytest.mark.parametrize(("kind", "share"), [("int8", 0.27), ("nf4", 0.16)])
@pytest.mark.nightly
def test_quantising_needs_little_more_than_its_result(backbones, kind, share):
    large, small = (peak_bytes(LOAD, x, f"model.quantization={kind}") for x in backbones)
    assert large - small <= share * size_of(backbones[0]) + 2 * 4 * HIDDEN * INNER


@pytest.mark.nightly
def test_a_table_in_half_precision_is_not_copied_to_float32(tiny, tmp_path):
    folder = write_model(tmp_path, "llama3", hidden_size=256, tie_word_embeddings=True)
    table = torch.ones(200_000, 256, dtype=torch.bfloat16)
    edit_weights(folder, {"model.embed_tokens.weight": table})
    edit_config(folder, vocab_size=len(table))
    settings = ["model.quantization=int8", "trainer.precision=bf16", "model.matmul=torch"]
    large, small = (peak_bytes(LOAD, x, *settings) for x in (folder, tiny("llama3")))
    assert large - small <= 3 * table.nbytes  # what is held, and the largest tensor twice
