"""The metrics in the files of TensorBoard, Weights & Biases and MLflow."""

import json
import struct

import pytest

from megatron_ptune import UserError, sweep, train
from megatron_ptune.training.plan import run_checks
from tests.support.runs import make_config, make_plan, read_metrics, run_folder


@pytest.mark.slow
def test_tensorboard_has_each_step_once_after_a_resume(tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = make_config(tmp_path, tiny("gpt2"), {"exp_manager.create_tensorboard_logger": True})
    train(config)
    train(config, ["trainer.max_steps=5"])
    # The second start's checkpoint is lost, so its steps are taken again.
    (run_folder(config) / "checkpoints/step_5").rename(tmp_path / "lost")
    train(config, ["trainer.max_steps=6"])
    events = EventAccumulator(str(run_folder(config) / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train_loss")] == [1, 2, 3, 4, 5, 6]
    for key, tag in (("train_loss", "train_loss"), ("val_loss", "tasks/kind/val_loss")):
        values = [event.value for event in events.Scalars(tag)]
        assert values == pytest.approx(read_metrics(config, key))


def wandb_history(path):
    """A .wandb file is a LevelDB log of protobuf records, in blocks of 32 kB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 2**15) < 7:
            place += left
        _, size, kind = struct.unpack_from("<IHB", content, place)
        pending, place = pending + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # whole, or the last of several parts
            items, pending = Record.FromString(pending).history.item, b""
            yield {x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in items}


@pytest.mark.external
def test_weights_and_biases_offline(tiny, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    manager = {
        "create_wandb_logger": True,
        "wandb_logger_kwargs": {"offline": True, "project": "p"},
    }
    config = make_config(tmp_path, tiny("gpt2"), {"exp_manager": manager})
    train(config)
    wandb.teardown()
    (file,) = (run_folder(config) / "wandb").glob("offline-run-*/*.wandb")
    losses = [(x["step"], x["train_loss"]) for x in wandb_history(file) if "train_loss" in x]
    assert losses == list(enumerate(read_metrics(config, "train_loss"), 1))


@pytest.mark.external
def test_mlflow_has_a_sweeps_winner_whole_and_goes_on_after_a_resume(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    options = {"tracking_uri": (tmp_path / "store").as_uri(), "experiment_name": "e"}
    manager = {"create_mlflow_logger": True, "mlflow_logger_kwargs": options}
    config = make_config(tmp_path, tiny("gpt2"), {"exp_manager": manager})
    sweep(config, ["model.seed=1,2"])
    train(run_folder(config) / "config.yaml", ["trainer.max_steps=5"])
    client = MlflowClient(options["tracking_uri"])
    (run,) = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert (run.info.status, run.data.params["model.global_batch_size"]) == ("FINISHED", "4")
    losses = sorted(
        (x.step, x.value) for x in client.get_metric_history(run.info.run_id, "train_loss")
    )
    assert losses == list(enumerate(read_metrics(config, "train_loss"), 1))


def test_a_missing_extra_is_named_before_the_weights_load(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(run_checks, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="create_wandb_logger needs the `wandb` extra"):
        make_plan(make_config(tmp_path, tiny("gpt2"), {"exp_manager.create_wandb_logger": True}))
