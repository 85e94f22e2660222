"""Where each task's trainable vectors start. It depends on the seed and the task's name alone."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice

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


def initial_inputs(model: ModelConfig, vocabulary: Vocabulary, hidden: int) -> dict[str, Tensor]:
    """For each new task, its prompt; or, under p-tuning, its inputs to the encoder."""
    lengths = {task.taskname: task.total_virtual_tokens for task in model.task_templates}
    inputs = {}
    for index, task in enumerate(model.new_tasks):
        generator = torch.Generator().manual_seed(derive_seed(model.seed, "prompt", task))
        if model.virtual_prompt_style == "prompt-tuning":
            method: str = model.prompt_tuning.new_prompt_init_methods[index]
        else:
            method = "random" if model.p_tuning.encoder_type == "embedding" else "standard normal"

        if method == "text":
            text = model.prompt_tuning.new_prompt_init_text[index]
            ids = vocabulary.tokenizer.encode(text or "")
            if not ids or max(ids) >= vocabulary.size:
                raise UserError(f"new_prompt_init_text of {task!r} has no known token. Reword it.")
        elif method == "vocab":
            common = vocabulary.common_ids
            ids = [common[i] for i in torch.randperm(len(common), generator=generator)]
        else:
            scale = vocabulary.typical_entry() if method == "random" else 1.0
            inputs[task] = scale * torch.randn(lengths[task], hidden, generator=generator)
            continue
        inputs[task] = vocabulary.vectors(list(islice(cycle(ids), lengths[task])))
    return inputs
