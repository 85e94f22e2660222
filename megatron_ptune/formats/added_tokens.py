"""Virtual tokens as a tokenizer's added tokens, with ids after all that the backbone has."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.formats.usage import json_file
from megatron_ptune.utils.errors import UserError


class AddedTokens:
    """A copy of a tokenizer, with an added token for each of some tasks' virtual tokens."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, tasks: Sequence[TaskSpec]) -> None:
        self._tokenizer = tokenizer
        self.spellings = {
            task.name: [f"<|prompt_{task.name}_{k}|>" for k in range(task.virtual_tokens)]
            for task in tasks
        }
        self.backend = tokenizers.Tokenizer.from_str(tokenizer.spec.definition)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.first_id = max(vocab_size, tokenizer.size)
        virtual = [token for tokens in self.spellings.values() for token in tokens]
        # A table's padding takes part in the softmax, so its rows must stay as they are.
        padding = [f"<|padding_{id_}|>" for id_ in range(tokenizer.size, vocab_size) if virtual]
        self.backend.add_special_tokens(
            [tokenizers.AddedToken(token, normalized=False) for token in padding + virtual]
        )
        self.ids = range(self.first_id, self.first_id + len(virtual))
        if list(map(self.backend.token_to_id, virtual)) != list(self.ids):
            raise UserError(
                f"The tokenizer cannot take {virtual[0]} and the others as its next tokens. If it "
                "has them already, give the task another name with `ptune prompts rename`."
            )

    def ids_of(self, task: str, ours: Sequence[int]) -> list[int]:
        """Returns its ids for `ours`, in which the task's virtual token k is ~k."""
        virtual = [self.backend.token_to_id(token) or 0 for token in self.spellings.get(task, ())]
        return [id_ if id_ >= 0 else virtual[~id_] for id_ in ours]

    def spelled(self, ids: Sequence[int]) -> str:
        return "".join(self.backend.id_to_token(id_) or "" for id_ in ids)

    def files(self, **settings: Any) -> dict[str, bytes]:
        """Returns the tokenizer's files, for a class that takes tokenizer.json as it is."""
        special, definition = self._tokenizer.special, self.backend.to_str()
        roles = {"bos": special.bos, "pad": special.pad, "unk": self._tokenizer.unknown_id}
        # Engines want these two, for which GPT-2 has its EOS.
        roles |= {x: special.eos for x in ("pad", "unk") if roles[x] is None} | {"eos": special.eos}
        added = {token.pop("id"): token for token in json.loads(definition)["added_tokens"]}
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{f"{x}_token": self.spelled([id_]) for x, id_ in roles.items() if id_ is not None},
            "clean_up_tokenization_spaces": False,
            "added_tokens_decoder": added,
            **settings,
        }
        return {
            "tokenizer.json": definition.encode(),
            "tokenizer_config.json": json_file(config),
            # Where llama.cpp's converter looks for a T5's.
            "added_tokens.json": json_file({self.spelled([id_]): id_ for id_ in self.ids}),
        }
