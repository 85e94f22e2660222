"""Text to token ids, such that nothing in a user's data can become a special token.

Every special token is renamed to an alias that no text can contain, because it is drawn at random
for each process. A template's own special tokens are rewritten to their aliases, and the filled
template is then tokenised in one piece, exactly as the original tokenizer would.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from megatron_ptune.specs.vocabulary import TokenizerSpec


class Tokenizer:
    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec = spec
        self.special = spec.special
        settings = json.loads(spec.definition)
        self.special_ids: dict[str, int] = {
            token["content"]: token["id"] for token in settings["added_tokens"] if token["special"]
        }
        self.unknown_id = _unknown_id(settings["model"])
        secret = secrets.token_hex(12)
        self._aliases = {token: f"<{secret}{id_}>" for token, id_ in self.special_ids.items()}
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._special_token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(_renamed(settings, self._aliases)))

    @property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    @cached_property
    def digest(self) -> str:
        content = f"{tokenizers.__version__} {self.special} {self.spec.definition}"
        return hashlib.sha256(content.encode()).hexdigest()

    def trust(self, text: str) -> str:
        """Let the special tokens that are written in `text` work."""
        return self._special_token.sub(lambda match: self._aliases[match[0]], text)

    def encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text).ids)

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and the character offset at which each token ends."""
        encoding = self._backend.encode(text)
        return encoding.ids, [end for _, end in encoding.offsets]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=True))

    def spell(self, ids: Sequence[int]) -> str:
        """Decode, with the special tokens written out."""
        text = str(self._backend.decode(list(ids), skip_special_tokens=False))
        for token, alias in self._aliases.items():
            text = text.replace(alias, token)
        return text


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
