"""Decoding through FlashAttention and graphs: real ones on a GPU, and tapes on a CPU."""

import pytest
from transformers import AutoTokenizer

from megatron_ptune import load
from megatron_ptune.backbones import decode_graphs
from megatron_ptune.inference import model_loading
from megatron_ptune.kernels.attention.decode_plan import SHORTEST_SHARED
from tests.support.devices import GPUS, TRITON_DEVICE, runs_triton
from tests.support.runs import records
from tests.support.taped_graphs import graphs_on

pytestmark = runs_triton

FLASH = ["model.use_flash_attention=true", "trainer.precision=32"]
FLASH.append(f"trainer.accelerator={'gpu' if GPUS else 'cpu'}")
OPTIONS = {"max_batch_size": 3, "tokens_to_generate": 4, "compute_logprob": True}


def assert_same(found, expected):
    for ours, plain in zip(found, expected, strict=True):
        assert ours.tokens == plain.tokens
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-3)


@pytest.mark.parametrize("name", ["slim-gpt2", "deep-slim-mistral", "deep-slim-flan-t5"])
def test_replays_write_what_the_plain_path_does(tuned, monkeypatch, name):
    rows = records(4, ["kind", "echo"])
    expected = load(tuned(name), ["trainer.accelerator=cpu"]).generate(rows, **OPTIONS)
    replays, replay = [], decode_graphs.DecodeGraphs._replay

    def counted(graphs, size, *arguments):
        replays.append(size)
        return replay(graphs, size, *arguments)

    monkeypatch.setattr(decode_graphs.DecodeGraphs, "_replay", counted)
    monkeypatch.setattr(model_loading, "uses_cuda_graphs", lambda *_, **__: True)
    with graphs_on(TRITON_DEVICE):
        model = load(tuned(name), FLASH)
        assert_same(model.generate(rows, **OPTIONS), expected)
    assert not model.predictor.runner.graphs.has_failed
    assert replays.count(4) > 1  # three rows are padded to four


def test_flash_decoding_attends_a_long_prefix_apart(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny("slim-gpt2"))
    start = tokenizer.decode(tokenizer.encode(records(1)[0]["text"] * 20)[:70])
    plain = load(backbone=tiny("slim-gpt2"), overrides=["trainer.accelerator=cpu"])
    prompts = [start + word for word in (" plum", " fox", " a saw")]
    model = load(backbone=tiny("slim-gpt2"), overrides=FLASH)
    assert_same(model.generate(prompts, **OPTIONS), plain.generate(prompts, **OPTIONS))
    assert model.predictor.runner.manager.reused_tokens > 2 * SHORTEST_SHARED
