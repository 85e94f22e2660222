"""What a run leaves for people to read: report.html and the dashboards' own files."""

import json
import struct
from html.parser import HTMLParser

import pytest

from megatron_ptune import UserError, load, train
from megatron_ptune.training import dashboards
from tests.support.runs import KIND_TASK, make_config, read_metrics, records, run_folder, write_rows

MARKUP = '<script>alert("x")</script><img src=x>'
WITH_SCORES = {"exp_manager.report_rows": 6}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.rows, self._cell = [], [], None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self._cell = ""

    def handle_data(self, data):
        if self._cell is not None:
            self._cell += data

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(self._cell)
            self._cell = None


def test_the_report_has_the_curves_the_scores_and_the_errors(tiny, tmp_path):
    task = KIND_TASK | {"choices": "auto"}
    config = make_config(tmp_path, tiny("gpt2"), WITH_SCORES | {"name": MARKUP}, [task])
    rows = [{"text": MARKUP, "label": label} for label in ("fruit", "tool", "animal")] * 2
    data = write_rows(tmp_path / "valid.jsonl", rows)
    model = load(train(config))
    page = Page(run_folder(config) / "report.html")

    untuned = make_config(
        tmp_path / "b", tiny("gpt2"), {"model.virtual_prompt_style": "no-prompts"}
    )
    before, after = load(train(untuned)).evaluate(data), model.evaluate(data)
    assert ["loss", f"{before['loss']:.3f}", f"{after['loss']:.3f}"] in page.rows
    predicted = model.generate(MARKUP)[0].text
    for label in {"fruit", "tool", "animal"} - {predicted}:
        assert [label, predicted, "2"] in page.rows
        assert page.rows.count([f"text: {MARKUP}", label, predicted]) == 2
    curves = [own["points"].split() for tag, own in page.tags if tag == "polyline"]
    assert list(map(len, curves)) == [3, 1, 1]
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}


def test_a_run_without_validation_rows_still_has_its_curve(tiny, tmp_path):
    config = make_config(tmp_path, tiny("t5"), WITH_SCORES | {"model.data.validation_ds": None})
    train(config)
    assert [tag for tag, _ in Page(run_folder(config) / "report.html").tags].count("svg") == 1


def test_a_row_that_is_empty_without_its_prompt_has_no_before(tiny, tmp_path):
    task = KIND_TASK | {"prompt_template": "<|VIRTUAL_PROMPT_0|>{text}{label}"}
    config = make_config(tmp_path, tiny("gpt2"), WITH_SCORES, [task])
    write_rows(tmp_path / "valid.jsonl", [*records(2), {"text": "", "label": "tool"}])
    train(config)
    rows = Page(run_folder(config) / "report.html").rows
    assert ["loss", "none", f"{read_metrics(config, 'val_loss')[-1]:.3f}"] in rows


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


def test_a_missing_extra_is_named_before_the_weights_load(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(dashboards, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="create_wandb_logger needs the `wandb` extra"):
        train(make_config(tmp_path, tiny("gpt2"), {"exp_manager.create_wandb_logger": True}))
