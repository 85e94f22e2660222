"""Cutting a document into passages that a teacher can read, and those into sentences."""

import re
from bisect import bisect_right

from megatron_ptune.tokenization.tokenizer import Tokenizer

_PARAGRAPH_END = re.compile(r"\n\s*\n")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z])|(?<=[。！？])|\s*\n\s*")  # noqa: RUF001
_SHORTEST_SENTENCE, _LONGEST_SENTENCE = 20, 300


def split_passages(text: str, tokenizer: Tokenizer, most_tokens: int) -> list[str]:
    """Each ends with a paragraph, or else a sentence, if one ends in its second half."""
    _, ends = tokenizer.encode_with_ends(text)
    passages, start = [], 0
    while (limit := bisect_right(ends, start) + most_tokens) < len(ends):
        stop = ends[limit - 1]
        middle = (start + stop) // 2
        for boundary in (_PARAGRAPH_END, _SENTENCE_END):
            if found := [match.end() for match in boundary.finditer(text, middle + 1, stop)]:
                stop = found[-1]
                break
        passages.append(text[start:stop])
        start = stop
    return [passage.strip() for passage in (*passages, text[start:]) if passage.strip()]


def split_sentences(passage: str) -> list[str]:
    """Long ones are cut, and fragments such as headings are left out."""
    sentences = [x for x in _SENTENCE_END.split(passage) if len(x) >= _SHORTEST_SENTENCE]
    return [sentence[:_LONGEST_SENTENCE] for sentence in sentences or [passage]]
