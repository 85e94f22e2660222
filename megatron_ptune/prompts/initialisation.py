"""Where each task's trainable vectors start. It depends on the seed and the task's name alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.data.tokenizer import Tokenizer
from megatron_ptune.errors import UserError
from megatron_ptune.seeds import derive_seed

# Vocabularies list frequent pieces first, and those have the best-trained vectors.
_COMMON_TOKENS = 5000


@dataclass(frozen=True)
class Vocabulary:
    """The backbone's tokens, as a source of starting values."""

    tokenizer: Tokenizer
    size: int
    vectors: Callable[[list[int]], Tensor]

    @property
    def common_ids(self) -> list[int]:
        special = set(self.tokenizer.special_ids.values())
        count = min(_COMMON_TOKENS, self.size, self.tokenizer.size)
        return [id_ for id_ in range(count) if id_ not in special]

    def typical_entry(self) -> float:
        """The root mean square of a word vector: near 0.1 for GPT-2, and 10 or more for T5."""
        return float(self.vectors(self.common_ids).double().square().mean().sqrt())


def initial_inputs(
    model: ModelConfig, vocabulary: Vocabulary, hidden: int, old: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """For each new task, its prompt; or, under p-tuning, its inputs to the encoder.

    `old` has the stored vectors of the tasks that have an `init_from_task`.
    """
    inputs = {}
    for index, template in enumerate(model.new_templates):
        task, length = template.taskname, template.total_virtual_tokens
        generator = torch.Generator().manual_seed(derive_seed(model.seed, "prompt", task))
        if model.virtual_prompt_style == "prompt-tuning":
            method = model.prompt_tuning.new_prompt_init_methods[index]
        else:
            method = "task" if task in old else "random"

        if method == "task":
            vectors = old[task]
        elif method == "text":
            ids = vocabulary.tokenizer.encode(model.prompt_tuning.new_prompt_init_text[index] or "")
            if not ids or max(ids) >= vocabulary.size:
                raise UserError(f"new_prompt_init_text of {task!r} has no known token. Reword it.")
            vectors = vocabulary.vectors(ids)
        elif method == "vocab":
            common = torch.tensor(vocabulary.common_ids)
            drawn = common[torch.randperm(len(common), generator=generator)[:length]]
            vectors = vocabulary.vectors(drawn.tolist())
        else:
            scale = 1.0 if model.has_prompt_encoder else vocabulary.typical_entry()
            vectors = scale * torch.randn(length, hidden, generator=generator)
        inputs[task] = vectors[torch.arange(length) % len(vectors)]  # cut, or cycled
    return inputs
