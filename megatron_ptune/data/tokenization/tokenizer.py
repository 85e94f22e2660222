"""Text to token ids, such that nothing in a user's data can become a special token.

Every special token is renamed to an alias that no text can contain, because it is drawn at random
for each process. A template's own special tokens are rewritten to their aliases, and the filled
template is then tokenised in one piece, exactly as the original tokenizer would.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import tokenizers
from tokenizers.decoders import DecodeStream

from megatron_ptune.config.specs.vocabulary import TokenizerSpec


class PairFormat(NamedTuple):
    """How an encoder such as BERT takes two texts."""

    separator: str
    """The special tokens between them."""
    second_type: int
    """The token type after those."""


class Tokenizer:
    """A tokenizer in which only trusted text can give a special token."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec = spec
        self.special = spec.special
        settings = json.loads(spec.definition)
        self.special_ids: dict[str, int] = {
            token["content"]: token["id"] for token in settings["added_tokens"] if token["special"]
        }
        self.unknown_id = _unknown_id(settings["model"])
        self.is_bpe = settings["model"].get("type") == "BPE"
        self._secret = secret = f"{secrets.randbits(96):029}"  # digits, which have no case
        self._aliases = {token: self.alias(id_) for token, id_ in self.special_ids.items()}
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._special_start = re.compile(f"(?={self._special_token.pattern}).", re.S)
        self._alias = re.compile(f"<{secret}([0-9]+)>")
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(_renamed(settings, self._aliases)))

    @property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    @cached_property
    def digest(self) -> str:
        content = f"{tokenizers.__version__} {self.special} {self.spec.definition}"
        return hashlib.sha256(content.encode()).hexdigest()

    @cached_property
    def pair_format(self) -> PairFormat:
        original = tokenizers.Tokenizer.from_str(self.spec.definition)
        original.no_padding()
        original.no_truncation()
        pair = original.encode("a", "a")
        second = pair.sequence_ids.index(1)
        between = [
            i for i in range(pair.sequence_ids.index(0), second) if pair.special_tokens_mask[i]
        ]
        if between:
            return PairFormat("".join(pair.tokens[i] for i in between), pair.type_ids[second])
        # A tokenizer.json without a post-processor does not say.
        eos = "" if self.special.eos is None else self.spell([self.special.eos])
        return PairFormat(eos, 1) if eos == "[SEP]" else PairFormat(2 * eos, 0)

    def trust(self, text: str) -> str:
        """Returns `text` in a form in which the special tokens that it spells work."""
        return self._special_token.sub(lambda match: self._aliases[match[0]], text)

    def untrust(self, trusted: str) -> str:
        """Returns a trusted text with its special tokens spelled as the vocabulary has them."""
        for token, alias in self._aliases.items():
            trusted = trusted.replace(alias, token)
        return trusted

    def shield(self, text: str) -> str:
        """Returns `text` in a form that `trust` leaves alone, as a part of a larger text."""
        return self._special_start.sub(lambda match: f"{self._secret}_{ord(match[0]):07}", text)

    def unshield(self, text: str) -> str:
        return re.sub(f"{self._secret}_([0-9]{{7}})", lambda match: chr(int(match[1])), text)

    def alias(self, id_: int) -> str:
        """Returns how a special token is written in trusted text."""
        return f"<{self._secret}{id_}>"

    def special_in(self, trusted: str) -> list[int]:
        return list(map(int, self._alias.findall(trusted)))

    def from_last_special(self, trusted: str) -> str:
        """Returns the end of a text, which has the same tokens whatever comes before it."""
        return trusted[max(0, trusted.rfind(f"<{self._secret}")) :]

    def without_special(self, trusted: str) -> str:
        return self._alias.sub("", trusted)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text).ids
        return ids

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the ids, and the character offset at which each token ends."""
        encoding = self._backend.encode(text)
        return encoding.ids, [end for _, end in encoding.offsets]

    def encode_words(self, words: Sequence[str]) -> tuple[list[int], list[int]]:
        """Returns the ids of the words, each encoded as if after a space, and each id's word."""
        spaced = [word if word[:1] in ("", " ") else f" {word}" for word in words]
        encoding = self._backend.encode(spaced, is_pretokenized=True)
        return encoding.ids, [number or 0 for number in encoding.word_ids]

    def decode_stream(self, lead: Sequence[int]) -> Callable[[int], str | None]:
        """Returns a function that takes each token after `lead`, and gives whole characters."""
        return partial(DecodeStream(list(lead), skip_special_tokens=True).step, self._backend)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=True))

    def piece(self, id_: int) -> str:
        """Returns a token as the vocabulary writes it."""
        return str(self._backend.id_to_token(id_))

    def spell(self, ids: Sequence[int]) -> str:
        """Returns the text with special tokens written out, and any look-alike text marked."""
        text = str(self._backend.decode(list(ids), skip_special_tokens=False))
        return self.untrust(self._special_token.sub(r"[\g<0> as text]", text))


def _unknown_id(model: dict[str, Any]) -> int | None:
    if isinstance(model["vocab"], dict):
        return model["vocab"].get(model.get("unk_token"))
    return model.get("unk_id")


def _renamed(settings: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """Rename in the vocabulary too: T5's holds `</s>` as a piece that plain text would match."""
    for token in settings["added_tokens"]:
        token["content"] = aliases.get(token["content"], token["content"])
    model = settings["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(piece, piece): id_ for piece, id_ in model["vocab"].items()}
    else:
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if not (left in aliases or right in aliases or left + right in aliases)
        ]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    # The caller adds BOS and EOS, and decides what to cut.
    return settings | {"post_processor": None, "truncation": None, "padding": None}
