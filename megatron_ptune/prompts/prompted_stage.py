"""From the tasks' parts to what a stage reads for one microbatch."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.backbones.graph_runner import CudaGraphRunner
from megatron_ptune.backbones.stage import Stage
from megatron_ptune.batching.microbatch import Microbatch
from megatron_ptune.batching.packing import PromptPlaces
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.task import Depth
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.prompts.parts import Parts
from megatron_ptune.specs.prompt import EMBEDDINGS, PROJECTOR, layer_of
from megatron_ptune.speech.audio import Recording
from megatron_ptune.speech.whisper import SpeechEncoder
from megatron_ptune.speech.whisper_files import SpeechEncoderFiles
from megatron_ptune.utils.cache import cache_folder
from megatron_ptune.utils.errors import UserError


class PromptedStage:
    """A stage, and the places of the tasks' prompts. `depths` has the tasks that have one."""

    def __init__(self, stage: Stage, model: ModelConfig, depths: Mapping[str, Depth]) -> None:
        self.stage, self.world = stage, stage.runtime.world
        self.places = PromptPlaces.of(model.task_templates, depths)
        self.shares_prefix = model.share_prefix and stage.architecture.generates
        self.replayer: CudaGraphRunner | None = None
        files, cache = SpeechEncoderFiles(model.speech_encoder), model.data.index_mapping_dir
        self._speech = SpeechEncoder(files, self.world.device, cache_folder(cache))

    def __call__(self, batch: Microbatch, received: Tensor | None, parts: Parts) -> Tensor:
        rows: dict[str, list[Tensor]] = {}
        for own in parts.values():
            for name in (name for name in own if name == EMBEDDINGS or layer_of(name) is not None):
                rows.setdefault(name, []).append(own[name])
        for task, recording in batch.recordings if self.world.is_first_stage else ():
            rows.setdefault(EMBEDDINGS, []).append(self._projected(task, recording, parts))
        stacked = {name: own[0] if len(own) == 1 else torch.cat(own) for name, own in rows.items()}
        if self.replayer is not None and torch.is_grad_enabled():
            return self.replayer(batch, stacked)
        return self.stage(batch, received, stacked)

    def _projected(self, task: str, recording: Recording, parts: Parts) -> Tensor:
        frames = to_device(self._speech.frames(recording), self.world.device)
        projector = parts.get(task, {}).get(PROJECTOR)
        if projector is None or projector.shape[1] != frames.shape[1]:
            raise UserError(
                f"{recording.name} is speech, but the task {task!r} was not tuned on speech from "
                "this model.speech_encoder."
            )
        return F.linear(F.layer_norm(frames, frames.shape[1:]), projector)
