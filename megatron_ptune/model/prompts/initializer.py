"""Each task's first trainable values. They depend on the seed and the task's name alone."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatron_ptune.config.specs.hyperparameters import Hyperparameters, PromptInit
from megatron_ptune.config.specs.prompt import EMBEDDINGS, PROJECTOR, Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.boundary_tokens import decoder_start
from megatron_ptune.data.rows import InputSequence, TokenIds
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.model.batching.packing import PromptOffsets, pack_sequences
from megatron_ptune.model.methods import array_specs, prompt_method
from megatron_ptune.model.methods.method import ArraySpecs
from megatron_ptune.model.prompts.adapter_start import AdapterStart, start_adapter
from megatron_ptune.model.prompts.parts import local_parts
from megatron_ptune.model.stage import Stage
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.seeds import derive_seed

# Vocabularies list frequent pieces first, and those have the best-trained vectors.
_COMMON_TOKENS = 5000
# A projector first gives vectors of this share of the embedding RMS.
_PROJECTED_RMS = 0.25


class PromptInitializer:
    """Makes the first values of what trains. All ranks make one, and call it, together."""

    def __init__(self, stage: Stage, tokenizer: Tokenizer, seed: int) -> None:
        self._stage, self._world = stage, stage.runtime.world
        self._tokenizer, self._seed = tokenizer, seed
        count = min(_COMMON_TOKENS, stage.architecture.vocab_size, tokenizer.size)
        self._common_ids = np.setdiff1d(np.arange(count), [*tokenizer.special_ids.values()])
        rms = 0.0
        if self._world.is_first_stage:
            rms = float(self._embed(self._common_ids).double().square().mean().sqrt())
        self.embedding_rms = self._world.everyone.broadcast_object(rms)
        """The root mean square of an embedding: near 0.1 for GPT-2, and 10 or more for T5."""

    def virtual_tokens(
        self, task: TaskSpec, init: PromptInit, stored: Prompt, hyperparameters: Hyperparameters
    ) -> dict[str, Tensor]:
        """This rank's parts of a task's first prompt. The method `task` starts from `stored`."""
        if task.depth is None:
            return {}
        length, scale = task.template.virtual_tokens, hyperparameters.init_scale
        method = prompt_method(stored)
        if init.method == "task" and method and method.virtual_tokens:  # a probe has none
            resized = {
                name: _resized(stored[name], length) if spec.per_token else stored[name]
                for name, spec in array_specs([method], self._stage.architecture).items()
            }
            return local_parts(resized, self._stage)
        generator = self._generator("prompt", task.name)
        if init.method == "random":
            # An encoder's inputs have unit size, and its output is scaled instead.
            scale *= self.embedding_rms if hyperparameters.encoder is None else 1.0
            drawn = torch.randn(length, self._stage.architecture.hidden_size, generator=generator)
            return local_parts({EMBEDDINGS: scale * drawn.numpy()}, self._stage)
        if init.method == "teacher" and task.depth == "input" and len(init.ids) > length > 1:
            is_here = self._world.is_first_stage
            return {EMBEDDINGS: scale * self._pooled(np.array(init.ids), length)} if is_here else {}
        if init.ids:
            ids = np.array(init.ids)
        elif init.method == "text":
            ids = self._ids_of(init.text or "", task.name)
        else:
            ids = self._common_ids[torch.randperm(len(self._common_ids), generator=generator)]
        ids = _resized(ids, length)
        if task.depth == "layers":
            return self._keys_and_values(ids.astype(np.int32))
        return {EMBEDDINGS: scale * self._embed(ids)} if self._world.is_first_stage else {}

    def adapter(self, task: TaskSpec, specs: ArraySpecs, stored: Prompt) -> AdapterStart:
        """This stage's part of a task's first adapter, which is empty if it has none."""
        if not task.has_adapter:
            return AdapterStart({}, {})
        return start_adapter(self._stage, specs, stored, lambda x: self._generator(x, task.name))

    def projector(self, task: str, width: int) -> NDArray[np.float32]:
        shape = self._stage.architecture.hidden_size, width
        drawn = torch.randn(shape, generator=self._generator(PROJECTOR, task))
        return _PROJECTED_RMS * self.embedding_rms / width**0.5 * drawn.numpy()

    def _generator(self, purpose: str, task: str) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self._seed, purpose, task))

    def _ids_of(self, text: str, task: str) -> NDArray[np.int64]:
        ids = np.array(self._tokenizer.encode(text))
        if not len(ids) or ids.max() >= self._stage.architecture.vocab_size:
            raise UserError(f"new_prompt_init_text of {task!r} has no known token. Reword it.")
        return ids

    def _embed(self, ids: NDArray[Any]) -> Tensor:
        return self._stage.embed_tokens(torch.tensor(ids, device=self._world.device))

    def _pooled(self, ids: NDArray[Any], length: int) -> Tensor:
        """The first token's vector, and then the means of runs of the others'."""
        runs = [ids[:1], *np.array_split(ids[1:], length - 1)]
        return torch.stack([self._embed(run).mean(dim=0) for run in runs])

    def _keys_and_values(self, ids: TokenIds) -> dict[str, Tensor]:
        """The keys and values of real tokens in this stage's layers, and their last states."""
        stage, encoder_ids, decoder_ids = self._stage, None, ids
        if stage.architecture.has_encoder:
            start = decoder_start(self._tokenizer, stage.architecture)
            encoder_ids, decoder_ids = ids, np.insert(ids[:-1], 0, start)
        sequence = InputSequence("", encoder_ids, decoder_ids, outputs=np.array([0]))
        batch = pack_sequences(
            [sequence],
            PromptOffsets(),
            self._world.device,
            share_prefix=False,
            conv_history=stage.architecture.conv_history,
            keeps_states=True,
        )
        recorded: dict[str, Tensor] = {}
        run_pipeline(
            self._world,
            [batch],
            lambda batch, received: stage(batch, received, {}, recorded),
            lambda _, states: (states, None),
            backward=False,
        )
        return {name: part.float() for name, part in recorded.items()}


def _resized(array: NDArray[Any], length: int) -> NDArray[Any]:
    """The array cut to that length, or repeated up to it."""
    return array[np.arange(length) % max(1, len(array))]
