"""CTranslate2, given our rows and our prompt.

It takes no prompt, so the virtual tokens are written over the embeddings of unused tokens.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import torch
from ctranslate2.converters import TransformersConverter
from torch import Tensor, nn
from transformers import AutoTokenizer

from benchmarks.peer import load_model
from megatron_ptune.inference.engine.requests import Request

_FIRST_UNUSED = 31_000  # among the rarest of GPT-2 and T5; the benchmark compares the texts


class _Converter(TransformersConverter):
    def __init__(self, backbone: str, prompt: Tensor) -> None:
        super().__init__(backbone)
        self._backbone, self._prompt = backbone, prompt

    def load_model(self, *_: Any, **__: Any) -> Any:
        model = load_model(self._backbone)
        embeddings = model.get_input_embeddings().weight.data
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())  # no longer tied
        embeddings[_FIRST_UNUSED : _FIRST_UNUSED + len(self._prompt)] = self._prompt
        # transformers 5 says that every T5 is tied, and the converter would scale its outputs.
        model.config.tie_word_embeddings = getattr(model.config, "scale_decoder_outputs", False)
        return model


class CTranslate2Peer:
    def __init__(
        self,
        backbone: str,
        prompt: Tensor,
        device: torch.device,
        folder: Path,
        weights: str = "float32",
    ) -> None:
        if not folder.exists():
            _Converter(backbone, prompt).convert(str(folder))
        self._tokenizer, self._virtual_tokens = AutoTokenizer.from_pretrained(backbone), len(prompt)
        self._has_encoder = not (folder / "vocabulary.json").exists()
        kind = ctranslate2.Translator if self._has_encoder else ctranslate2.Generator
        self._engine = kind(
            str(folder), device.type, compute_type=weights, intra_threads=torch.get_num_threads()
        )

    def answers(self, requests: Sequence[Request], batch: int) -> list[str]:
        """Greedy. It sorts the rows by length, and a decoder computes the prompt once."""
        most = max(request.params.max_tokens for request in requests)
        inputs = [
            x.input.decoder_ids if x.input.encoder_ids is None else x.input.encoder_ids
            for x in requests
        ]
        pieces = [
            self._tokenizer.convert_ids_to_tokens(
                [x if x >= 0 else _FIRST_UNUSED + ~x for x in ids]
            )
            for ids in (ids.tolist() for ids in inputs)
        ]
        options = {"max_batch_size": batch, "beam_size": 1}
        if self._has_encoder:
            results = self._engine.translate_batch(pieces, max_decoding_length=most, **options)
            answers = [self._tokenizer.convert_tokens_to_ids(x.hypotheses[0]) for x in results]
        else:
            results = self._engine.generate_batch(
                [row[self._virtual_tokens :] for row in pieces],
                static_prompt=pieces[0][: self._virtual_tokens],
                include_prompt_in_result=False,
                max_length=most,
                **options,
            )
            answers = [result.sequences_ids[0] for result in results]
        return [self._tokenizer.decode(x, skip_special_tokens=True).strip() for x in answers]
