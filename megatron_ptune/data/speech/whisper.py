"""A frozen Whisper encoder, run once for each recording. Its frames then come from the cache."""

import hashlib
import io
import math
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.external import Attachment, BadAttachmentError
from megatron_ptune.data.speech.audio import SAMPLE_RATE, SAMPLES_PER_FRAME, read_samples
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.utils.cache import (
    cache_key,
    entry_path,
    file_stamp,
    read_entry,
    source_digest,
    write_entry,
)
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.text_files import read_json_object

if TYPE_CHECKING:
    import torch

# Whisper pads every recording to 30 s. A multiple of this costs far less for short ones.
WINDOW_SECONDS = 3

_FRAMES_STACKED = 4


class WhisperEncoder:
    """A frozen Whisper encoder. Planning asks for its width, so only embedding imports torch."""

    def __init__(self, name: str, cache: Path) -> None:
        self._name, self._cache = name, cache
        self._expected: set[str] = set()

    @cached_property
    def width(self) -> int:
        settings = read_json_object(self._folder.require("config.json"))
        if settings.get("model_type") != "whisper":
            raise self._folder.error("is no Whisper model. Name one, such as openai/whisper-tiny")
        return _FRAMES_STACKED * int(settings["d_model"])

    @property
    def lasting_name(self) -> str:
        return self._folder.lasting_name

    @cached_property
    def fingerprint(self) -> str:
        from megatron_ptune.pretrained.weight_files import WeightFiles  # it needs torch

        files, digest = WeightFiles(self._folder), hashlib.sha256()
        keys = {key.removeprefix("model."): key for key in files}
        for name in sorted(x for x in keys if x.startswith("encoder.")):
            whole = tuple(slice(0, size) for size in files.shape(keys[name]))
            digest.update(files.read(keys[name], whole).float().numpy().tobytes())
        return digest.hexdigest()[:32]

    def hold_to(self, fingerprints: set[str]) -> None:
        self._expected = fingerprints
        try:
            if fingerprints:
                self.fetch_weights()
        except UserError:  # rows of text do without it
            return
        self._check_weights()

    def _check_weights(self) -> None:
        if self._expected and self._expected != {self.fingerprint}:
            raise UserError(
                f"The prompts were tuned on other weights than {self.lasting_name} has. Give the "
                "original with model.speech_encoder=PATH."
            )

    def whereabouts(self) -> str:
        return self._folder.whereabouts()

    def fetch_weights(self) -> None:
        _ = self._fetched

    def embed(self, attachment: Attachment, device: "torch.device") -> NDArray[np.float32]:
        """Returns a recording's embeddings, each of four of Whisper's frames side by side."""
        self._check_weights()
        key = cache_key(self._signature, attachment.digest)
        path = entry_path(self._cache, "speech", key)
        if (stored := read_entry(path)) is not None:
            return np.load(io.BytesIO(stored))
        try:
            frames = self.encode(read_samples(attachment), attachment.positions, device)
        except BadAttachmentError as problem:
            raise UserError(str(problem)) from None
        np.save(content := io.BytesIO(), frames)
        write_entry(path, content.getvalue())
        return frames

    def encode(
        self, samples: NDArray[np.float32], positions: int, device: "torch.device"
    ) -> NDArray[np.float32]:
        import torch.nn.functional as F

        extractor, encoder = self._model
        encoder.to(device)
        window = WINDOW_SECONDS * SAMPLE_RATE
        length = window * math.ceil(positions * SAMPLES_PER_FRAME / window)
        mel = extractor(samples, sampling_rate=SAMPLE_RATE, max_length=length, return_tensors="pt")
        # The encoder's own forward insists on the whole 30 s.
        states = F.gelu(encoder.conv1(mel.input_features.to(device)))
        states = F.gelu(encoder.conv2(states)).mT
        states = states + encoder.embed_positions.weight[: states.shape[1]]
        for layer in encoder.layers:
            states = layer(states, None)
        frames = encoder.layer_norm(states).flatten()[: positions * self.width]
        return frames.view(positions, -1).cpu().numpy()

    @cached_property
    def _folder(self) -> ModelFolder:
        return ModelFolder(self._name, "model.speech_encoder")

    @cached_property
    def _fetched(self) -> Path:
        config = self._folder.require("config.json")
        self._folder.fetch_weights()
        return config.parent

    @cached_property
    def _signature(self) -> str:
        """It changes when the weights or this module do."""
        folder, path = self._folder, self._fetched
        files = folder.weight_files() if folder.is_local else []
        stamps = [file_stamp(str(path / name)) for name in files]
        return repr((folder.lasting_name, folder.revision, stamps, source_digest(__name__)))

    @cached_property
    def _model(self) -> tuple[Any, Any]:
        import transformers

        transformers.logging.disable_progress_bar()
        model = transformers.WhisperModel.from_pretrained(self._fetched, dtype="float32")
        extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
        return extractor, model.encoder.eval().requires_grad_(False)
