"""An answer has the tokens that the whole text gives it, though its input is not read again."""

import random
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import pytest
import tokenizers

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.data.answer_tokens import AnswerTokenizer
from megatron_ptune.data.template_filling import FilledTemplate
from megatron_ptune.data.tokenization.loading import load_tokenizer
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.model.backbone import open_backbone

ENDINGS = [" Kind:", "\nKind:", "again", "it:\n\n", "\n\n\n", " 42", "? ", ":", "le.", ""]
PIECES = ["app", "le", " ", "  ", "\n", "4", "2", ":", ".", "'s", "Kind", " fox", "é", "s", "a"]


@pytest.fixture(params=["gpt2", "llama2", "llama3", "t5"])
def tokenizer(request, tiny):
    return load_tokenizer(TokenizerConfig(), open_backbone(str(tiny(request.param))).pretrained)


def filled_with(text, tokenizer):
    return FilledTemplate(last_text=text, last_ids=tokenizer.encode(text))


def test_any_input_and_ending_give_the_tokens_of_the_whole_text(tokenizer):
    draw = random.Random(0)
    for ending in ENDINGS:
        answers = AnswerTokenizer(tokenizer, ending)
        texts = ["".join(draw.choices(PIECES, k=draw.randint(1, 4))) for _ in range(50)]
        for field, answer in product(texts[:30], texts[30:]):
            filled = filled_with(field + ending, tokenizer)
            whole, known = tokenizer.encode(field + ending + answer), len(filled.last_ids)
            continues = whole[:known] == filled.last_ids and whole[known:]
            expected = continues or tokenizer.encode(answer)
            assert answers.encode(answer, filled) == expected, (field, ending, answer)


@pytest.mark.parametrize("tokenizer", ["gpt2", "llama2"], indirect=True)
def test_an_input_is_not_tokenised_again(tokenizer):
    answers, filled = AnswerTokenizer(tokenizer, " Kind:"), filled_with("a fox Kind:", tokenizer)
    with patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        answers.encode(" animal", filled)
    encode.assert_called_once_with(" Kind: animal")


@pytest.mark.parametrize("tokenizer", ["gpt2"], indirect=True)
def test_digits_in_threes_are_counted_from_the_field(tokenizer):
    vocabulary = {token: n for n, token in enumerate([*"01234567", "67"])}
    threes = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("6", "7")]))
    threes.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
    digits = Tokenizer(replace(tokenizer.spec, definition=threes.to_str()))
    answers = AnswerTokenizer(digits, "2345")
    assert answers.encode("67", filled_with("2345", digits)) == [8]
    assert answers.encode("67", filled_with("12345", digits)) == [6, 7]
