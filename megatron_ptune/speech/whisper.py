"""A frozen Whisper encoder, run once for each recording. Its frames then come from the cache."""

import hashlib
import math
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from megatron_ptune.speech.audio import (
    SAMPLE_RATE,
    SAMPLES_PER_FRAME,
    BadRecordingError,
    Recording,
)
from megatron_ptune.speech.whisper_files import SpeechEncoderFiles
from megatron_ptune.utils.atomic import atomic_write
from megatron_ptune.utils.errors import UserError

# Whisper pads every recording to 30 s. A multiple of this costs far less for short ones.
WINDOW_SECONDS = 3

_CODE = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()


class SpeechEncoder:
    def __init__(self, files: SpeechEncoderFiles, device: torch.device, cache: Path) -> None:
        self._files, self._device, self._cache = files, device, cache

    def frames(self, recording: Recording) -> NDArray[np.float32]:
        """[frames, width], each four of Whisper's side by side."""
        made_of = (self._files.signature, _CODE, recording.digest)
        key = hashlib.sha256(repr(made_of).encode()).hexdigest()
        path = self._cache / "speech" / key[:2] / f"{key[2:32]}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.load(path)
        try:
            frames = self.encode(recording.samples(), recording.frames)
        except BadRecordingError as problem:
            raise UserError(str(problem)) from None
        with suppress(OSError, UserError):  # without a cache it is only slower
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                np.save(file, frames)
        return frames

    @torch.no_grad()
    def encode(self, samples: NDArray[np.float32], count: int) -> NDArray[np.float32]:
        extractor, encoder = self._whisper
        window = WINDOW_SECONDS * SAMPLE_RATE
        length = window * math.ceil(count * SAMPLES_PER_FRAME / window)
        mel = extractor(samples, sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="pt")
        # The encoder's own forward insists on the whole 30 s.
        states = F.gelu(
            encoder.conv2(F.gelu(encoder.conv1(mel.input_features.to(self._device))))
        ).mT
        states = states + encoder.embed_positions.weight[: states.shape[1]]
        for layer in encoder.layers:
            states = layer(states, None)
        frames = encoder.layer_norm(states).flatten()[: count * self._files.width]
        return frames.view(count, -1).cpu().numpy()

    @cached_property
    def _whisper(self) -> tuple[Any, Any]:
        try:
            import transformers
        except ImportError:
            raise UserError("Speech needs the `speech` extra: pip install '.[speech]'.") from None
        transformers.logging.disable_progress_bar()
        model = transformers.WhisperModel.from_pretrained(self._files.fetch(), dtype=torch.float32)
        extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
        return extractor, model.encoder.to(self._device).eval()
