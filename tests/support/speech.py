"""Tones for speech, and a tiny random Whisper."""

import io
import tarfile

import numpy as np
import soundfile
import torch

from tests.support.runs import records, write_rows

PITCHES = {"fruit": 300, "animal": 900, "tool": 2100}


def tone(pitch, seconds=0.3, rate=8000, channels=1, kind="WAV"):
    wave = 0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)
    soundfile.write(content := io.BytesIO(), np.tile(wave[:, None], channels), rate, format=kind)
    return content.getvalue()


def spoken(rows):
    """Every other row, the task `kind`'s, has a recording in place of its text."""
    for number, row in enumerate(rows):
        if row["taskname"] == "kind":
            content = tone(PITCHES[row["label"]] + number, 0.1 + 0.03 * number)
            yield row | {"text": f"{number}.wav", "text_type": "SPEECH"}, content
        else:
            yield row, None


def write_speech(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"d_model": 8, "vocab_size": 8, "max_target_positions": 8, "num_mel_bins": 20}
    for stack in ("encoder", "decoder"):
        sizes |= {f"{stack}_layers": 1, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 8}
    ids = dict.fromkeys((f"{x}_token_id" for x in ("pad", "bos", "eos", "decoder_start")), 0)
    config = transformers.WhisperConfig(**sizes, **ids, init_std=0.3, begin_suppress_tokens=None)
    transformers.WhisperModel(config).save_pretrained(folder / "whisper")

    rows = list(spoken(records(16, ["kind", "echo"])))
    for number, members in enumerate((rows[:1], rows[1:12], rows[12:])):
        with tarfile.open(folder / f"shard_0{number}.tar", "w") as tar:
            for row, content in (pair for pair in members if pair[1]):
                member = tarfile.TarInfo(f"./clips/{row['text']}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    write_rows(folder / "train.jsonl", [row for row, _ in rows[:11]])
    write_rows(folder / "validation.jsonl", [row for row, _ in rows[11:]])
    return folder


def with_speech(config, folder):
    config["model"]["speech_encoder"] = str(folder / "whisper")
    config["model"]["data"] = {
        "train_manifest": str(folder / "train.jsonl"),
        "train_audio_path": str(folder / "shard_{00..02}.tar"),
        "validation_manifest": str(folder / "validation.jsonl"),
        "validation_audio_path": str(folder / "shard__OP_01..02_CL_.tar"),
    }
    return config
