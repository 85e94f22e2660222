"""A row's whole input as vectors, for engines that take them, such as vLLM."""

from collections.abc import Mapping

import torch
from torch import Tensor

from megatron_ptune.config.specs.prompt import EMBEDDINGS, Prompt, is_lora
from megatron_ptune.formats.format import INPUTS_ONLY
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.model.families import weight_map
from megatron_ptune.model.methods import check_fits
from megatron_ptune.utils.errors import UserError


class EmbeddingReader:
    """Turns requests into input vectors, reading only the embeddings of their tokens."""

    def __init__(self, backbone: Backbone, prompts: Mapping[str, Prompt]) -> None:
        if backbone.architecture.layers_read_ids:
            raise UserError("prompt_embeds cannot serve a backbone whose layers look up token ids.")
        for task, prompt in prompts.items():
            check_fits(task, prompt, backbone.architecture)
        self._prompts = prompts
        self._files = backbone.pretrained.weights(backbone.architecture)
        (source,) = weight_map(backbone.architecture)["embedding.weight"]
        self._key = source.key_in(self._files)
        self._scale = backbone.architecture.embedding_scale
        self._known: dict[int, Tensor] = {}

    def embed(self, request: Request) -> Tensor:
        """Returns the input's vectors, without positions, which the other engine adds."""
        given, prompt = request.input, self._prompts.get(request.task or "", {})
        if any(map(is_lora, prompt)):
            raise UserError(
                f"prompt_embeds cannot give {request.task!r}, whose adapter changes the layers. "
                "Export it as peft or hf."
            )
        if prompt and EMBEDDINGS not in prompt:
            raise UserError(f"prompt_embeds cannot give {request.task!r}: {INPUTS_ONLY}.")
        if given.attachments:
            raise UserError(f"{request.origin}: prompt_embeds takes text, not speech.")
        ids = (given.decoder_ids if given.encoder_ids is None else given.encoder_ids).tolist()
        for id_ in {id_ for id_ in ids if id_ >= 0} - self._known.keys():
            row = self._files.read(self._key, (slice(id_, id_ + 1), slice(None)))
            self._known[id_] = self._scale * row[0].float()
        vectors = [self._known[x] if x >= 0 else torch.tensor(prompt[EMBEDDINGS][~x]) for x in ids]
        return torch.stack(vectors)
