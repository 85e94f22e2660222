"""Random weights and rows, the same in every process. No weight is written to a file."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.gpu.grid import RowSize
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.pretrained.hugging_face import HuggingFaceModel
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.pretrained.protocol import Region, Weights
from megatron_ptune.pretrained.stacked_experts import StackedExperts

VIRTUAL_TOKENS = 20

_POSITIONS = 4096
_SPECIAL_TOKENS = ("<pad>", "</s>", "<unk>")
_WORDS = [f"w{number}" for number in range(200)]
_ANSWER_WORDS = 4  # with EOS, about as many targets as a row of squad has
_TEMPLATE_TOKENS = 2


class RandomBackbone(HuggingFaceModel):
    """Its folder has a config, and a tokenizer that makes each word one token."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], device: torch.device) -> None:
        self._device = device
        usual = {"max_position_embeddings": _POSITIONS, "pad_token_id": 0, "eos_token_id": 1}
        self._config = transformers.AutoConfig.for_model(**(usual | dict(settings)))
        self._config.save_pretrained(folder)
        # A word for every id, so that whatever is decoded has to be turned into text.
        words = [f"w{number}" for number in range(self._config.vocab_size - len(_SPECIAL_TOKENS))]
        vocabulary = {word: id_ for id_, word in enumerate([*_SPECIAL_TOKENS, *words])}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
        super().__init__(ModelFolder(str(folder)))

    def model(self) -> Any:
        kind = transformers.AutoModelForCausalLM
        if self._config.is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM
        torch.manual_seed(0)
        with self._device:
            return kind.from_config(self._config, dtype=torch.bfloat16).eval()

    def weights(self, architecture: Architecture) -> Weights:
        weights, experts = (
            _StateDict(self.folder.name, self.model().state_dict()),
            architecture.experts,
        )
        return weights if experts is None else StackedExperts(weights, experts.count)

    def prompt(self) -> Tensor:
        """Of the size of the backbone's embeddings."""
        generator = torch.Generator().manual_seed(0)
        prompt = torch.randn(VIRTUAL_TOKENS, self._config.hidden_size, generator=generator)
        scale = 1.0 if self._config.is_encoder_decoder else self._config.initializer_range
        return scale * prompt.to(self._device)


class _StateDict:
    def __init__(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        self.name, self._tensors = name, tensors

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._tensors[key].shape)

    def read(self, key: str, region: Region) -> Tensor:
        return self._tensors[key][region]


def random_case(backbone: RandomBackbone, size: RowSize, steps: int, virtual_tokens: int) -> Case:
    """With rows for that many steps, of lengths spread evenly around `size.tokens`."""
    own_tokens = size.tokens - virtual_tokens
    lengths = own_tokens * np.linspace(1 - size.spread, 1 + size.spread, steps * size.batch)
    generator = np.random.default_rng(0)
    folder = Path(backbone.folder.name) / f"rows-{size.tokens}"
    folder.mkdir()
    with (folder / "training.jsonl").open("w", encoding="utf-8") as file:
        for length in lengths:
            words = generator.choice(_WORDS, round(length) - _TEMPLATE_TOKENS)
            text, answer = words[:-_ANSWER_WORDS], words[-_ANSWER_WORDS:]
            print(json.dumps({"text": " ".join(text), "answer": " ".join(answer)}), file=file)
    return Case(
        backbone.folder.name,
        folder,
        size.batch,
        virtual_tokens,
        max_length=backbone.config["max_position_embeddings"],
        pretrained=backbone,
    )
