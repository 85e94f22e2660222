import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.config.specs.sampling_params import SamplingParams
from megatron_ptune.data.rows import TokenizedInput
from megatron_ptune.data.tokenization.detokenizer import Detokenizer
from megatron_ptune.data.tokenization.loading import load_tokenizer
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.engine.sequences import DecodeSequence
from megatron_ptune.inference.engine.step_output import ScoredToken
from megatron_ptune.pretrained.opening import open_pretrained

PIECES = ["saw", " is", " ", "\n", ":", "壶", "烫", "é", "😊", "\N{REPLACEMENT CHARACTER}"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


@pytest.fixture(scope="module", params=["llama2", "gpt2"])
def tokenizer(tiny, request):
    return load_tokenizer(TokenizerConfig(), open_pretrained(str(tiny(request.param))))


def text_of(tokenizer, given, answer):
    detokenizer = Detokenizer(tokenizer, given)
    for token in answer:
        detokenizer.add(token)
    return detokenizer.text


def test_an_answer_is_whole_after_any_input(tokenizer):
    @given(TEXTS, TEXTS)
    def check(question, answer):
        asked, whole = tokenizer.encode(f"a{question}"), tokenizer.encode(f"a{question}{answer}")
        if whole[: len(asked)] == asked:
            assert text_of(tokenizer, asked, whole[len(asked) :]) == answer

    check()


@pytest.mark.parametrize("character", ["é", "壶", "😊"])
def test_an_input_may_end_inside_a_character(tokenizer, character):
    size = len(character.encode())
    asked, whole = tokenizer.encode(f"a烫{character}"), tokenizer.encode(f"a烫{character}烫 is")
    for missing in range(1, size):
        cut = len(asked) - missing
        assert text_of(tokenizer, whole[:cut], whole[cut:]) == f"{character}烫 is"
        assert text_of(tokenizer, whole[:cut], whole[len(asked) :]) == "烫 is"


def test_a_stray_byte_spoils_nothing_before_it(tokenizer):
    asked, whole = tokenizer.encode("a"), tokenizer.encode("a烫壶 is")
    answer = whole[len(asked) :]
    cut_short = text_of(tokenizer, asked, answer[:4])
    assert cut_short == "烫\N{REPLACEMENT CHARACTER}"
    assert text_of(tokenizer, asked, answer[:4] + answer[6:]) == f"{cut_short} is"


@pytest.mark.parametrize("min_tokens", [0, 4])
def test_an_end_string_may_be_spelt_in_bytes(tokenizer, min_tokens):
    asked, whole = tokenizer.encode("a壶"), tokenizer.encode("a壶烫。is")
    params = SamplingParams(max_tokens=20, min_tokens=min_tokens, stop_strings=("。",))
    request = Request(
        None, "here", TokenizedInput(encoder_ids=None, decoder_ids=np.array(asked)), params
    )
    sequence = DecodeSequence(0, request, tokenizer, None, torch.device("cpu"))
    outputs = sequence.advance(list(map(ScoredToken, whole[len(asked) :])))
    result = next(output.result for output in outputs if output.is_last)
    assert (result.text, result.finish_reason) == ("烫", "stop")
