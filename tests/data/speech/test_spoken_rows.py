import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from megatron_ptune import UserError, load, train
from megatron_ptune.data.rows import EXTERNAL
from tests.support.models import load_reference
from tests.support.processes import exit_status
from tests.support.runs import (
    DEEP,
    DEEP_TASKS,
    ECHO_TASK,
    KIND_TASK,
    make_config,
    make_train_step,
    read_metrics,
    relative_error,
)
from tests.support.speech import tone, with_speech

CPU = torch.device("cpu")
TASKS = [KIND_TASK, ECHO_TASK]


@pytest.mark.parametrize("name", ["gpt2", "flan-t5"])
def test_loss_and_gradient_equal_transformers_given_the_frames(
    tiny, speech, encoder, tmp_path, name
):
    plan, train_step = make_train_step(
        with_speech(make_config(tmp_path, tiny(name), tasks=TASKS), speech)
    )
    model, losses = load_reference(tiny(name)), []
    prompts = {
        task: {key: torch.tensor(x, requires_grad=True) for key, x in parts.items()}
        for task, parts in train_step.table.finished().items()
    }
    assert [set(parts) for parts in prompts.values()] == [
        {"embeddings", "projector"},
        {"embeddings"},
    ]
    words = model.get_input_embeddings().weight
    for row in plan.data.training.rows:
        parts, frames = prompts[row.task], iter(())
        for recording in row.attachments:
            frames = iter(
                F.layer_norm(torch.tensor(encoder.embed(recording, CPU)), [32])
                @ parts["projector"].T
            )
        ids = (row.decoder_ids[:-1] if row.encoder_ids is None else row.encoder_ids).tolist()
        vectors = [
            next(frames) if x == EXTERNAL else words[x] if x >= 0 else parts["embeddings"][~x]
            for x in ids
        ]
        text = torch.tensor(row.decoder_ids).long()
        decoder = {} if row.encoder_ids is None else {"decoder_input_ids": text[None, :-1]}
        logits = model(inputs_embeds=torch.stack(vectors)[None], **decoder).logits[0]
        start = row.answer_start if row.encoder_ids is None else 1
        losses.append(F.cross_entropy(logits[start - 1 :], text[start:], reduction="none"))
    expected = torch.cat(losses).mean()
    rows = plan.data.training.rows
    torch.cat(
        [x for x, row in zip(losses, rows, strict=True) if row.task == "kind"]
    ).mean().backward()
    loss, *_ = train_step.measure(rows, 1, lambda: False)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (
        relative_error(
            train_step.table.prompts[0].projector.grad, prompts["kind"]["projector"].grad
        )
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


def test_generate_finds_a_recording_in_a_shard_unless_a_file_has_its_name(
    loose, speech, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.wav").write_bytes(tone(300))
    model = load(train(loose), [f"model.data.test_audio_path={speech}/*.tar"])
    (tmp_path / "rows.jsonl").write_text('{"text": "12.wav", "text_type": "SPEECH"}')
    model.predict("rows.jsonl", "answers.jsonl", compute_logprob=True)
    expected = json.loads((tmp_path / "answers.jsonl").read_text())["logprobs"]
    assert model.generate("12.wav", compute_logprob=True)[0].logprobs == pytest.approx(expected)
    (tmp_path / "12.wav").write_bytes(tone(1234))
    assert model.generate("12.wav", compute_logprob=True)[0].logprobs != pytest.approx(expected)


def test_a_files_name_alone_is_speech_to_a_task_that_has_heard_some(loose, tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(tone(300))
    model = load(train(loose))
    inputs = [str(path), *({"text": str(path), "text_type": kind} for kind in ("SPEECH", "TEXT"))]
    alone, spoken, typed = (model.generate(x, compute_logprob=True) for x in inputs)
    assert alone[0].logprobs == pytest.approx(spoken[0].logprobs) != typed[0].logprobs


def test_a_prompt_is_held_to_the_encoder_that_it_was_tuned_on(loose, speech, tmp_path, capsys):
    (tmp_path / "clip.wav").write_bytes(tone(300))
    folder = shutil.copytree(speech / "whisper", tmp_path / "whisper")
    loose["model"]["speech_encoder"] = str(folder)
    archive, weights = train(loose), load_file(folder / "model.safetensors")
    further = [f"exp_manager.explicit_log_dir={tmp_path / 'next'}", "model.new_tasks=[kind]"]
    further.append(f"model.restore_path={archive}")

    weights["decoder.layer_norm.bias"] += 1  # only the encoder counts, under either of its names
    save_file({f"model.{key}": x for key, x in weights.items()}, folder / "model.safetensors")
    load(archive)

    weights["encoder.layer_norm.bias"] += 1
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"other weights than .*whisper has"):
        load(archive)
    with pytest.raises(UserError, match=r"other weights than .*whisper has"):
        train(loose, further)
    with pytest.raises(UserError, match="the speech encoder's fingerprint was"):
        train(loose, ["trainer.max_steps=4"])
    original = f"model.speech_encoder={speech / 'whisper'}"
    load(archive, [original])
    train(loose, [*further, original])

    other = train(loose, [f"exp_manager.explicit_log_dir={tmp_path / 'other'}"])
    renamed = tmp_path / "renamed.ptune"
    assert exit_status("prompts", "rename", other, "kind", "sort", "--output", renamed) == 0
    assert (
        exit_status("prompts", "merge", archive, renamed, "--output", tmp_path / "both.ptune") == 2
    )
    assert "two versions of" in capsys.readouterr().err

    away = (folder / "model.safetensors").rename(tmp_path / "away")
    model = load(archive)
    assert len(model.generate([{"text": "a saw"}])) == 1
    away.rename(folder / "model.safetensors")
    with pytest.raises(UserError, match=r"other weights than .*whisper has"):
        model.generate([{"text": str(tmp_path / "clip.wav"), "text_type": "SPEECH"}])
