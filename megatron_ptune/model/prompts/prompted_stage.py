"""A stage that takes its tasks' prompts, and embeds its rows' attachments."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.config.specs.external import Attachment, ExternalEncoder
from megatron_ptune.config.specs.prompt import EMBEDDINGS, PROJECTOR, is_lora
from megatron_ptune.kernels.joining import joined
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.model.adapter_bank import HeldAdapters
from megatron_ptune.model.batching.microbatch import Microbatch
from megatron_ptune.model.graphs.recorder import GraphRecorder
from megatron_ptune.model.methods import array_specs
from megatron_ptune.model.methods.deep import DeepPrompt
from megatron_ptune.model.methods.shallow import ShallowPrompt
from megatron_ptune.model.prompts.bundles import Bundle, BundledParts
from megatron_ptune.model.prompts.parts import Parts
from megatron_ptune.model.stage import Stage
from megatron_ptune.parallel.world import World
from megatron_ptune.utils.errors import UserError


@dataclass(frozen=True)
class PromptedStage:
    """A stage that is called with each task's parts, and stacks them for its layers."""

    stage: Stage
    external_encoder: ExternalEncoder
    share_prefix: bool
    recorder: GraphRecorder | None = None
    """The recorder of its CUDA graphs, or None if it runs without them."""

    @property
    def world(self) -> World:
        return self.stage.runtime.world

    @property
    def can_share_prefix(self) -> bool:
        """Whether rows may share a common start. None do in an encoder, which sees all of each."""
        architecture = self.stage.architecture
        return self.share_prefix and architecture.generates and not architecture.has_encoder

    def __call__(
        self, batch: Microbatch, received: Tensor | None, parts: Parts, held: HeldAdapters
    ) -> Tensor:
        """Returns the stage's states. Adapters are among the `parts`, or else `held` apart."""
        return self.stage(batch, received, {**self.stacked(batch, parts), **held.factors})

    def stacked(self, batch: Microbatch, parts: Parts) -> dict[str, Tensor]:
        """The prompts as the stage takes them.

        `parts` has the tasks of the batch's `PromptOffsets`, in their order.
        """
        stacks = defaultdict(list)
        for task_parts in parts.values():
            for name, part in task_parts.items():
                if name in self._stacked_names:
                    stacks[name].append(part)
            for name, factor in self._factors(task_parts):
                stacks[name].append(factor[None])
        if self.world.is_first_stage:
            for task, attachment in batch.attachments:
                stacks[EMBEDDINGS].append(self._projected(task, attachment, parts))
        return {name: joined(x) for name, x in stacks.items()}

    def reads(self, bundle: Bundle) -> bool:
        """Whether the stage itself reads these arrays, on rows without attachments."""
        spec = bundle.spec
        return all(spec.shape) and (is_lora(spec.name) or spec.name in self._stacked_names)

    def with_bf16_adapters(self, parts: BundledParts) -> BundledParts:
        """Returns the parts with any adapters in bfloat16 if that is the precision, all at once.

        Under float16 some linears stay in float32, so there each rounds its own.
        """
        if self.stage.runtime.dtype != torch.bfloat16:
            return parts
        pairs = zip(parts.bundles, parts.tensors, strict=True)
        return parts.with_tensors([x.bfloat16() if is_lora(b.spec.name) else x for b, x in pairs])

    def _factors(self, parts: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields this rank's share of any adapter among one task's parts."""
        if not any(map(is_lora, parts)):
            return
        for site in chain.from_iterable(self.stage.adapter_sites.values()):
            a, b = map(parts.get, site.projection.array_names)
            if a is not None and b is not None:
                yield from zip(site.factor_names, site.factors(a, b), strict=True)

    @cached_property
    def _stacked_names(self) -> Container[str]:
        """The arrays that the stage reads from one stack for all tasks."""
        return array_specs([ShallowPrompt(0), DeepPrompt(0)], self.stage.architecture)

    def _projected(self, task: str, attachment: Attachment, parts: Parts) -> Tensor:
        device = self.world.device
        embeddings = to_device(self.external_encoder.embed(attachment, device), device)
        projector = parts.get(task, {}).get(PROJECTOR)
        if projector is None or projector.shape[1] != embeddings.shape[1]:
            raise UserError(
                f"{attachment.name} is speech, but the task {task!r} was not tuned on speech from "
                "this model.speech_encoder."
            )
        return F.linear(F.layer_norm(embeddings, embeddings.shape[1:]), projector)
