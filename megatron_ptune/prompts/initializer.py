"""Where each task's trainable values start. It depends on the seed and the task's name alone."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from megatron_ptune.backbones.stage import Stage
from megatron_ptune.batching.packing import Packer
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.rows import TokenIds
from megatron_ptune.parallel.pipeline import run_pipeline
from megatron_ptune.prompts.parts import Parts, local_parts
from megatron_ptune.specs.prompt import (
    EMBEDDINGS,
    HEAD_BIAS,
    HEAD_WEIGHT,
    MODULES,
    PROJECTOR,
    Prompt,
    virtual_parts,
)
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.seeds import derive_seed

# Vocabularies list frequent pieces first, and those have the best-trained vectors.
_COMMON_TOKENS = 5000
_PROJECTED_SIZE = 0.25


class PromptInitializer:
    """Every rank makes one, and calls it, at the same time."""

    def __init__(self, stage: Stage, tokenizer: Tokenizer) -> None:
        self._stage, self._world, self._tokenizer = stage, stage.runtime.world, tokenizer
        count = min(_COMMON_TOKENS, stage.architecture.vocab_size, tokenizer.size)
        self._common_ids = np.setdiff1d(np.arange(count), [*tokenizer.special_ids.values()])
        entry = 0.0
        if self._world.is_first_stage:
            entry = float(self._word_vectors(self._common_ids).double().square().mean().sqrt())
        self.embedding_rms = self._world.everyone.broadcast_object(entry)
        """The root mean square of a word vector: near 0.1 for GPT-2, and 10 or more for T5."""

    def __call__(
        self, model: ModelConfig, old: Mapping[str, Prompt], frame_widths: Mapping[str, int]
    ) -> Parts:
        """`old` has what is stored for the tasks that have an `init_from_task`.

        `frame_widths` has the tasks that have speech.
        """
        return {
            task.taskname: self._start(model, task, old.get(task.taskname))
            | self._modules(
                model, task, old.get(task.taskname, {}), frame_widths.get(task.taskname)
            )
            for task in model.new_templates
            if task.taskname in model.prompt_depths
        }

    def _start(self, model: ModelConfig, task: TaskConfig, old: Prompt | None) -> dict[str, Tensor]:
        name, length = task.taskname, task.total_virtual_tokens
        method, text = model.start_of(name)
        goes_on = method == "task" or not model.starts_from_words
        if old is not None and goes_on and all(map(len, virtual_parts(old).values())):
            resized = {key: _cycled(array, length) for key, array in virtual_parts(old).items()}
            return local_parts(resized, self._stage)
        generator = torch.Generator().manual_seed(derive_seed(model.seed, "prompt", name))
        scale = (model.starts_from_words and model.prompt_tuning.start_scale) or 1.0
        if method == "random":
            scale *= 1.0 if model.has_prompt_encoder else self.embedding_rms
            drawn = torch.randn(length, self._stage.architecture.hidden_size, generator=generator)
            return local_parts({EMBEDDINGS: scale * drawn.numpy()}, self._stage)
        if method == "text":
            ids = np.array(self._tokenizer.encode(text or ""))
            if not len(ids) or ids.max() >= self._stage.architecture.vocab_size:
                raise UserError(f"new_prompt_init_text of {name!r} has no known token. Reword it.")
        else:
            ids = self._common_ids[torch.randperm(len(self._common_ids), generator=generator)]
        ids = _cycled(ids, length)
        if model.prompt_depths[name] == "layers":
            return self._activations(ids.astype(np.int32))
        return {EMBEDDINGS: scale * self._word_vectors(ids)} if self._world.is_first_stage else {}

    def _modules(
        self, model: ModelConfig, task: TaskConfig, old: Prompt, frame_width: int | None
    ) -> dict[str, Tensor]:
        """A head starts at zero, and a projector gives vectors a little smaller than words'."""
        hidden, classes = self._stage.architecture.hidden_size, len(task.choice_list)
        fresh: Prompt = {}
        if task.has_head:
            fresh[HEAD_WEIGHT] = np.zeros((classes, hidden), np.float32)
            fresh[HEAD_BIAS] = np.zeros(classes, np.float32)
        if frame_width is not None:
            generator = torch.Generator().manual_seed(
                derive_seed(model.seed, PROJECTOR, task.taskname)
            )
            scale = _PROJECTED_SIZE * self.embedding_rms / frame_width**0.5
            fresh[PROJECTOR] = scale * torch.randn(hidden, frame_width, generator=generator).numpy()
        return local_parts(
            fresh | {name: old[name] for name in MODULES if name in old}, self._stage
        )

    def _word_vectors(self, ids: np.ndarray) -> Tensor:
        return self._stage.embed_tokens(torch.tensor(ids, device=self._world.device))

    def _activations(self, ids: TokenIds) -> dict[str, Tensor]:
        """The keys and values that real tokens have in this stage's layers."""
        stage, packer = self._stage, Packer(self._world.device)
        decoder_start, source, text = stage.architecture.decoder_start, None, ids
        if decoder_start is not None:
            source, text = ids, np.insert(ids[:-1], 0, decoder_start)
        text, start = packer.begin(None, source, text)
        packer.add_outputs(packer.add_text(text, start), np.array([0]))
        seen: dict[str, Tensor] = {}
        run_pipeline(
            self._world,
            [packer.finish()],
            lambda batch, received: stage(batch, received, {}, seen),
            lambda _, states: (states, None),
            backward=False,
        )
        return {name: keys_values.float() for name, keys_values in seen.items()}


def _cycled(rows: np.ndarray, length: int) -> np.ndarray:
    """Or cut."""
    return rows[np.arange(length) % max(1, len(rows))]
