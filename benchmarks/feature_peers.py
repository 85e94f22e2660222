"""What a user would run in place of each of our other features. It imports nothing of ours.

Each peer loads its model, and returns a function of rows. Run as a script, it does both.
"""

import copy
import io
import json
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

Rows = Sequence[dict[str, Any]]
Peer = Callable[[Rows], object]

_BATCH, _CHOICES_AT_ONCE = 32, 256


def _sorted_batches(rows: Rows, field: str) -> Iterator[list[str]]:
    texts = sorted((row[field] for row in rows), key=len)
    return (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))


def encoder(backbone: str, converted: str) -> Peer:
    """CTranslate2's BERT, with the mean of each row's states. A head would add next to nothing."""
    import ctranslate2

    model = ctranslate2.Encoder(converted, intra_threads=torch.get_num_threads())
    tokenizer = AutoTokenizer.from_pretrained(backbone)

    def answer(texts: list[str]) -> object:
        ids = tokenizer(texts, truncation=True).input_ids
        states = torch.as_tensor(np.array(model.forward_batch(ids).last_hidden_state))
        return [row[: len(x)].mean(0).tolist() for row, x in zip(states, ids, strict=True)]

    return lambda rows: list(map(answer, _sorted_batches(rows, "text")))


def classifier_training(backbone: str) -> Peer:
    """PEFT's LoRA on all linear layers: one pass over the rows, in batches of like lengths."""

    def train(rows: Rows) -> None:
        numbers = {label: number for number, label in enumerate({row["label"] for row in rows})}
        model, tokenizer = _classifier(backbone, len(numbers))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        rows = sorted(rows, key=lambda row: len(row["text"]))
        for start in range(0, len(rows), _BATCH):
            texts = [row["text"] for row in rows[start : start + _BATCH]]
            wanted = [numbers[row["label"]] for row in rows[start : start + _BATCH]]
            batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            with torch.enable_grad():
                model(**batch, labels=torch.tensor(wanted)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)

    return train


def onnx_export(backbone: str) -> Peer:
    """PEFT's `merge_and_unload`, and then PyTorch's exporter."""

    def write(rows: Rows) -> None:
        model, tokenizer = _classifier(backbone, len({row["label"] for row in rows}))
        batch = tokenizer([row["text"] for row in rows[:2]], padding=True, return_tensors="pt")
        names = ["input_ids", "attention_mask"]
        with tempfile.TemporaryDirectory() as folder:
            torch.onnx.export(
                model.merge_and_unload(),
                tuple(batch[name] for name in names),
                Path(folder, "model.onnx"),
                input_names=names,
                dynamic_axes={name: [0, 1] for name in names},
                dynamo=False,  # the older exporter is the faster one
            )

    return write


def speech(backbone: str, speech_encoder: str, shard: str) -> Peer:
    """transformers' Whisper encoder, whose frames go into T5."""
    import soundfile
    import soxr

    whisper = transformers.WhisperModel.from_pretrained(speech_encoder).encoder
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(speech_encoder)
    model = AutoModelForSeq2SeqLM.from_pretrained(backbone)
    projector = torch.nn.Linear(4 * whisper.config.d_model, model.config.d_model)

    def answer(names: list[str]) -> object:
        with tarfile.open(shard) as tar:
            files = [io.BytesIO(tar.extractfile(x).read()) for x in names]  # type: ignore[union-attr]
        samples = [soxr.resample(*soundfile.read(file), 16_000) for file in files]
        mel = extractor(samples, sampling_rate=16_000, return_tensors="pt").input_features
        frames = whisper(mel).last_hidden_state[:, : 4 * (max(map(len, samples)) // 1280 + 1)]
        inputs = projector(frames.unflatten(1, (-1, 4)).flatten(2))
        return model.generate(inputs_embeds=inputs, max_new_tokens=2)

    return lambda rows: list(map(answer, _sorted_batches(rows, "audio")))


def choices(backbone: str, labels: str) -> Peer:
    """transformers, scoring every label after a row's cached input."""
    model, tokenizer = _decoder(backbone)
    names = [
        f" {x}{tokenizer.eos_token}" for x in sorted(Path(labels).read_text().splitlines(), key=len)
    ]
    starts = range(0, len(names), _CHOICES_AT_ONCE)
    parts = [
        tokenizer(names[x : x + _CHOICES_AT_ONCE], padding=True, return_tensors="pt")
        for x in starts
    ]

    def scores(text: str) -> Iterator[torch.Tensor]:
        given = model(tokenizer(text, return_tensors="pt").input_ids, logits_to_keep=1)
        first = given.logits[0, -1].log_softmax(0)
        for part in parts:
            ids, cache = part.input_ids, copy.deepcopy(given.past_key_values)
            cache.batch_repeat_interleave(len(ids))
            logits = model(ids[:, :-1], past_key_values=cache).logits
            losses = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
            yield first[ids[:, 0]] - (losses.view(len(ids), -1) * part.attention_mask[:, 1:]).sum(1)

    return lambda rows: [torch.cat(list(scores(row["text"]))).argmax() for row in rows]


def compare(backbone: str, *adapters: str) -> Peer:
    """PEFT's batched `generate`, with each adapter merged in turn."""

    def answers(adapter: str, rows: Rows) -> Iterator[object]:
        model, tokenizer = _merged(backbone, adapter)
        for texts in _sorted_batches(rows, "text"):
            batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
            yield tokenizer.batch_decode(model.generate(**batch, max_new_tokens=4))

    return lambda rows: [list(answers(adapter, rows)) for adapter in adapters]


def export(backbone: str, adapter: str) -> Peer:
    """PEFT's `merge_and_unload`, and then `save_pretrained`."""

    def write(_: Rows) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for part in _merged(backbone, adapter):
                part.save_pretrained(folder)

    return write


def load(backbone: str) -> Peer:
    """transformers, up to the first token."""

    def first_token(rows: Rows) -> object:
        model, tokenizer = _decoder(backbone)
        return model.generate(**tokenizer(rows[0]["text"], return_tensors="pt"), max_new_tokens=1)

    return first_token


def _decoder(backbone: str) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(backbone)
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.float32), tokenizer


def _classifier(backbone: str, labels: int) -> tuple[Any, Any]:
    import peft

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        backbone, num_labels=labels
    )
    config = peft.LoraConfig(task_type="SEQ_CLS", r=16, target_modules="all-linear")
    return peft.get_peft_model(model, config).eval(), AutoTokenizer.from_pretrained(backbone)


def _merged(backbone: str, adapter: str) -> tuple[Any, Any]:
    import peft

    model, tokenizer = _decoder(backbone)
    return peft.PeftModel.from_pretrained(model, adapter).merge_and_unload(), tokenizer


if __name__ == "__main__":
    kind, file, *arguments = sys.argv[1:]
    with torch.no_grad():
        globals()[kind](*arguments)(list(map(json.loads, Path(file).read_text().splitlines())))
