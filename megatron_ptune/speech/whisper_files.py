"""The files of `model.speech_encoder`. Nothing is looked for until a row has speech."""

from functools import cached_property
from pathlib import Path

from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.speech.audio import stamp

_STACKED = 4


class SpeechEncoderFiles:
    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def width(self) -> int:
        """Of a frame, as the projector takes it."""
        self.folder.require("config.json")
        settings = self.folder.settings("config.json")
        if settings.get("model_type") != "whisper":
            raise self.folder.error("is no Whisper model. Name one, such as openai/whisper-tiny")
        return _STACKED * int(settings["d_model"])

    @cached_property
    def signature(self) -> str:
        """It changes when the weights do."""
        path, folder = self.fetch(), self.folder
        stamps = [stamp(str(path / name)) for name in folder.weight_files() if folder.is_local]
        return repr((folder.lasting_name, folder.revision, stamps))

    def fetch(self) -> Path:
        config = self.folder.require("config.json")
        for filename in self.folder.weight_files():
            self.folder.require(filename)
        return config.parent

    @cached_property
    def folder(self) -> ModelFolder:
        return ModelFolder(self._name, "model.speech_encoder")
