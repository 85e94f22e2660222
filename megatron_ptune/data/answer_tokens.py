"""An answer's tokens, as they follow a decoder's input."""

import re
from functools import lru_cache, partial

from megatron_ptune.data.template_filling import FilledTemplate
from megatron_ptune.data.tokenization.tokenizer import Tokenizer

_ANSWERS_KEPT = 1024
_ANCHOR = re.compile(r"[^\s\d]")  # how spaces or digits are split depends on where they begin


class AnswerTokenizer:
    """Tokenises answers. The input keeps the tokens that it will have alone, at inference.

    BPE's tokens are right wherever each fits its neighbour. So if an input ends with the tokens of
    the template's last words, those words can stand for it, and it is not tokenised twice.
    """

    def __init__(self, tokenizer: Tokenizer, ending: str) -> None:
        """`ending` is the template's own text just before the answer."""
        self._tokenizer, self._ending = tokenizer, ending
        ids = tokenizer.encode(ending)
        # The first token may take in the end of the field before it.
        self._overlap = ids[1:] if tokenizer.is_bpe and _ANCHOR.search(ending) else []
        self._after_ending = lru_cache(_ANSWERS_KEPT)(partial(_after, tokenizer, ending, ids))

    def encode(self, answer: str, filled: FilledTemplate) -> list[int]:
        overlap, text, ids = self._overlap, filled.last_text, filled.last_ids
        if overlap and ids[-len(overlap) :] == overlap and text.endswith(self._ending):
            return self._after_ending(answer).copy()
        return _after(self._tokenizer, text, ids, answer)


def _after(tokenizer: Tokenizer, text: str, text_ids: list[int], answer: str) -> list[int]:
    ids, known = tokenizer.encode(text + answer), len(text_ids)
    if ids[:known] == text_ids and len(ids) > known:
        return ids[known:]
    return tokenizer.encode(answer)
