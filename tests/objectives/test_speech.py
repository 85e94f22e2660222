import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_ptune import UserError, load, train
from megatron_ptune.data.rows import EXTERNAL
from megatron_ptune.speech import whisper
from megatron_ptune.speech.audio import BadAttachmentError, Recordings
from megatron_ptune.speech.whisper_files import WhisperFiles
from tests.support.models import load_reference
from tests.support.processes import exit_status
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    make_config,
    make_plan,
    make_train_step,
    read_metrics,
    relative_error,
    write_config,
    write_rows,
)
from tests.support.speech import tone, with_speech

TASKS = [KIND_TASK, ECHO_TASK]


@pytest.fixture
def encoder(speech, tmp_path):
    return whisper.Whisper(
        WhisperFiles(str(speech / "whisper")), torch.device("cpu"), tmp_path
    )


@pytest.fixture
def loose(tiny, speech, tmp_path):
    """A config whose second row names `clip.wav`, beside the manifest."""
    changes = {"model.speech_encoder": str(speech / "whisper")}
    config = make_config(tmp_path, tiny("gpt2"), changes)
    spoken = {"text": "clip.wav", "Text type": "speech", "label": "tool"}
    write_rows(tmp_path / "train.jsonl", [{"text": "clip.wav", "label": "tool"}, spoken])
    return config


def test_with_whispers_own_window_the_frames_are_transformers(
    encoder, speech, tmp_path, monkeypatch
):
    (tmp_path / "a.wav").write_bytes(tone(500, 0.5, 16_000))
    recording = Recordings(tmp_path)("a.wav")
    monkeypatch.setattr(whisper, "WINDOW_SECONDS", 30)
    mel = transformers.WhisperFeatureExtractor(20)(
        recording.samples(), sampling_rate=16_000, return_tensors="pt"
    )
    states = transformers.WhisperModel.from_pretrained(speech / "whisper").encoder(**mel)[0][0]
    ours = torch.tensor(encoder.encode(recording.samples(), recording.frames))
    assert relative_error(ours, states[:28].reshape(7, 32)) < 1e-4


@pytest.mark.parametrize(
    "options", [{"rate": 8000}, {"rate": 44_100, "channels": 2, "kind": "FLAC"}]
)
def test_any_rate_and_channels_give_the_same_sound(tmp_path, options):
    (tmp_path / "a").write_bytes(tone(500, rate=16_000))
    (tmp_path / "b").write_bytes(tone(500, **options))
    a, b = (Recordings(tmp_path)(name).samples()[200:-200] for name in "ab")
    np.testing.assert_allclose(a, b, atol=2e-3)


@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
def test_loss_and_gradient_equal_transformers_given_the_frames(
    tiny, speech, encoder, tmp_path, name
):
    plan, train_step = make_train_step(with_speech(make_config(tmp_path, tiny(name), tasks=TASKS), speech))
    model, losses = load_reference(tiny(name)), []
    prompts = {
        task: {key: torch.tensor(x, requires_grad=True) for key, x in own.items()}
        for task, own in train_step.table.finished().items()
    }
    assert [set(own) for own in prompts.values()] == [{"embeddings", "projector"}, {"embeddings"}]
    words = model.get_input_embeddings().weight
    for row in plan.data.training.rows:
        own, frames = prompts[row.task], iter(())
        for recording in row.attachments:
            frames = iter(
                F.layer_norm(torch.tensor(encoder.frames(recording)), [32]) @ own["projector"].T
            )
        ids = (row.text[:-1] if row.source is None else row.source).tolist()
        vectors = [
            next(frames) if x == EXTERNAL else words[x] if x >= 0 else own["embeddings"][~x]
            for x in ids
        ]
        text = torch.tensor(row.text).long()
        decoder = {} if row.source is None else {"decoder_input_ids": text[None, :-1]}
        logits = model(inputs_embeds=torch.stack(vectors)[None], **decoder).logits[0]
        losses.append(
            F.cross_entropy(logits[row.loss_start - 1 :], text[row.loss_start :], reduction="none")
        )
    expected = torch.cat(losses).mean()
    expected.backward()
    assert train_step.measure(plan.data.training.rows, 1)[0].item() == pytest.approx(
        expected.item(), rel=1e-5
    )
    assert (
        relative_error(train_step.table.prompts[0].projector.grad, prompts["kind"]["projector"].grad)
        < 1e-4
    )


@pytest.mark.parametrize(("name", "changes"), [("gpt2", {}), ("llama2", DEEP), ("t5", {})])
def test_an_archive_answers_speech_and_text_alone_as_in_a_batch(
    tiny, speech, tmp_path, name, changes
):
    config = with_speech(
        make_config(tmp_path, tiny(name), changes, DEEP_TASKS if changes else TASKS), speech
    )
    shards, data = f"model.data.test_audio_path={speech}/*.tar", speech / "validation.jsonl"
    model, apart = (
        load(archive := train(config), [shards]),
        load(archive, [shards, "model.share_prefix=false"]),
    )
    assert model.evaluate(data)["loss"] == pytest.approx(read_metrics(config, "val_loss")[-1])
    model.predict(data, tmp_path / "a.jsonl", compute_logprob=True, max_batch_size=2)
    apart.predict(data, tmp_path / "b.jsonl", compute_logprob=True, max_batch_size=1)
    for a, b in zip(
        *((tmp_path / f"{x}.jsonl").read_text().splitlines() for x in "ab"), strict=True
    ):
        assert json.loads(a)["logprobs"] == pytest.approx(json.loads(b)["logprobs"], rel=1e-4)
    with pytest.raises(
        UserError, match=r"line 2: the recording 12\.wav is not in .*test_audio_path"
    ):
        load(archive).predict(data, tmp_path / "c.txt")


def test_the_encoder_runs_once_for_a_file_and_again_when_it_changes(loose, tmp_path):
    encode = whisper.Whisper.encode
    with patch.object(whisper.Whisper, "encode", autospec=True, side_effect=encode) as calls:
        for pitch, count in ((411, 1), (411, 1), (412, 2)):
            (tmp_path / "clip.wav").write_bytes(tone(pitch))
            train(loose, restart=True)
            assert calls.call_count == count
    (tmp_path / "clip.wav").write_bytes(tone(413))
    with pytest.raises(UserError, match="the training data was"):
        train(loose)


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (None, "is not in"),
        (b"", "is empty"),
        (tone(300, 0), "is empty"),
        (b"not sound", "is no whole WAV or FLAC"),
        (tone(300)[:999], "is cut short"),
        (tone(300, 1, kind="FLAC")[:999], "is no whole WAV or FLAC"),
        (tone(300, 30.1), "is longer than 30 s"),
    ],
    ids=["missing", "no bytes", "no samples", "text", "cut WAV", "cut FLAC", "long"],
)
def test_a_bad_recording_names_its_row_and_file_until_it_is_mended(loose, tmp_path, content, fault):
    if content is not None:
        (tmp_path / "clip.wav").write_bytes(content)
    with pytest.raises(
        UserError, match=rf"train\.jsonl, line 2: the recording .*clip\.wav {fault}"
    ):
        make_plan(loose)
    (tmp_path / "clip.wav").write_bytes(tone(300))
    assert make_plan(loose).training.column("frames").tolist() == [0, 4]


@pytest.mark.parametrize(
    ("shards", "fault"),
    [
        ("shard_{00..01}.tar", None),
        ("shard_{01..02}.tar", "0.wav is in no shard"),
        ("shard_{00..03}.tar", "shard_03.tar cannot"),
    ],
)
def test_shards_are_named_by_a_pattern(tiny, speech, tmp_path, capsys, shards, fault):
    path = write_config(
        tmp_path, with_speech(make_config(tmp_path, tiny("t5"), tasks=TASKS), speech)
    )
    status = exit_status(
        "check", "--config", path, f"model.data.train_audio_path={speech / shards}"
    )
    shown, said = capsys.readouterr()
    assert (status == 2 and fault in said) if fault else "Text:[2 speech] Kind:" in shown


def test_a_member_of_another_folder_does_not_stand_in(speech):
    find = Recordings(shards=[str(speech / "*.tar")])
    assert find("0.wav").digest == find("/data/clips/0.wav").digest
    with pytest.raises(BadAttachmentError, match="is in no shard"):
        find("other/0.wav")


def test_a_files_name_alone_is_speech_to_a_task_that_has_heard_some(loose, tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(tone(300))
    model = load(train(loose))
    inputs = [str(path), *({"text": str(path), "text_type": kind} for kind in ("SPEECH", "TEXT"))]
    alone, spoken, typed = (model.generate(x, compute_logprob=True) for x in inputs)
    assert alone[0].logprobs == pytest.approx(spoken[0].logprobs) != typed[0].logprobs
