from unittest.mock import patch

import pytest
import torch
import transformers

from megatron_ptune import UserError, train
from megatron_ptune.data.speech import whisper
from megatron_ptune.data.speech.audio import Recordings, read_samples
from megatron_ptune.training import run_setup
from tests.support.runs import (
    relative_error,
)
from tests.support.speech import tone

CPU = torch.device("cpu")


def test_with_whispers_own_window_the_frames_are_transformers(
    encoder, speech, tmp_path, monkeypatch
):
    (tmp_path / "a.wav").write_bytes(tone(500, 0.5, 16_000))
    recording = Recordings(tmp_path)("a.wav")
    monkeypatch.setattr(whisper, "WINDOW_SECONDS", 30)
    mel = transformers.WhisperFeatureExtractor(20)(
        read_samples(recording), sampling_rate=16_000, return_tensors="pt"
    )
    states = transformers.WhisperModel.from_pretrained(speech / "whisper").encoder(**mel)[0][0]
    ours = torch.tensor(encoder.encode(read_samples(recording), recording.positions, CPU))
    assert relative_error(ours, states[:28].reshape(7, 32)) < 1e-4


def test_the_encoder_runs_once_for_a_file_and_again_when_it_changes(loose, tmp_path):
    encode = whisper.WhisperEncoder.encode
    with patch.object(whisper.WhisperEncoder, "encode", autospec=True, side_effect=encode) as calls:
        for pitch, count in ((411, 1), (411, 1), (412, 2)):
            (tmp_path / "clip.wav").write_bytes(tone(pitch))
            train(loose, restart=True)
            assert calls.call_count == count
    (tmp_path / "clip.wav").write_bytes(tone(413))
    with pytest.raises(UserError, match="the training data was"):
        train(loose)


def test_its_weights_are_fetched_before_the_ranks_can_wait_for_them(loose, tmp_path):
    (tmp_path / "clip.wav").write_bytes(tone(411))
    events = []
    fetch, join = whisper.WhisperEncoder.fetch_weights, run_setup.join_world
    with (
        patch.object(
            whisper.WhisperEncoder, "fetch_weights", lambda x: events.append("fetch") or fetch(x)
        ),
        patch.object(run_setup, "join_world", lambda x: events.append("join") or join(x)),
    ):
        train(loose)
    assert events == ["fetch", "join"]
