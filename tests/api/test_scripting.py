"""What a script can hook into and take out: callbacks, metrics, samples and tensors."""

import pytest
import torch

from megatron_ptune import Callback, UserError, load, train
from megatron_ptune.formats.storage.archive import read_archive
from tests.support.runs import (
    KEEP,
    make_config,
    read_metrics,
    read_status,
    records,
    saved_steps,
    write_rows,
)


class Recorder(Callback):
    def __init__(self, last_step):
        self.lines, self._last_step = [], last_step

    def on_step(self, metrics):
        self.lines.append(metrics)

    on_validation = on_step

    def should_stop(self):
        return bool(self.lines) and self.lines[-1]["step"] >= self._last_step


def test_callbacks_see_every_line_and_can_finish_a_run(tiny, tmp_path):
    config, recorder = make_config(tmp_path, tiny("gpt2")), Recorder(3)
    archive = train(
        config, {"trainer": {"max_steps": 9, "val_check_interval": 2}}, callbacks=[recorder]
    )
    assert recorder.lines == read_metrics(config)
    assert [x["step"] for x in recorder.lines if "val_loss" in x] == [2, 3]
    assert read_status(config) == {
        "status": "finished",
        "reason": "stopped by a callback after step 3",
        "step": 3,
    }
    assert load(archive).tasks == ["kind"]


def test_a_callbacks_error_is_its_own_and_loses_no_step(tiny, tmp_path):
    class Failing(Callback):
        def on_step(self, metrics):
            1 / (2 - metrics["step"])

    config = make_config(tmp_path, tiny("gpt2"))
    with pytest.raises(ZeroDivisionError):
        train(config, callbacks=[Failing()])
    assert saved_steps(config) == [2]


def test_a_metric_may_see_fields_that_the_template_does_not_read(tiny, tmp_path):
    rows = [row | {"meta": {"price": n / 2}} for n, row in enumerate(records(5))]
    changes = {"model.data.validation_ds": [write_rows(tmp_path / "priced.jsonl", rows)]}
    config = make_config(tmp_path, tiny("gpt2"), changes | {KEEP: {"monitor": "val_custom"}})

    def price(prediction, answer, row):
        assert row["label"] == answer
        return row["meta"]["price"]

    model = load(train(config, metric=price))
    assert read_metrics(config, "val_custom") == [1]
    assert model.evaluate(rows[3:], metric=price)["custom"] == 1.75
    assert model.evaluate(rows, metric=lambda prediction, answer: 2)["custom"] == 2


def test_functions_are_refused_where_they_would_not_be_called(tiny, tmp_path):
    config = make_config(
        tmp_path, tiny("gpt2"), {"trainer.devices": 2, "model.data_parallel_size": 2}
    )
    with pytest.raises(UserError, match="Run your script with torchrun"):
        train(config, callbacks=[Callback()])
    with pytest.raises(UserError, match="callbacks should be"):
        train(config, callbacks=[print])


def test_a_mapping_of_overrides_keeps_its_texts_as_they_are(tiny, tmp_path):
    template = '<|VIRTUAL_PROMPT_0|>"${text}", [a]: {label}'
    overrides = {"model.task_templates.0.prompt_template": template, "name": "${x}: 007"}
    archive = train(make_config(tmp_path, tiny("gpt2")), overrides)
    stored = read_archive(archive)
    assert stored.tasks["kind"].spec.template.prompt_template == template
    assert stored.provenance["name"] == "${x}: 007"
    assert len(load(archive, {"inference.tokens_to_generate": 1}).generate("plum")[0].tokens) == 1


def test_n_gives_each_input_its_own_samples_in_turn(tuned):
    model, options = (
        load(tuned("gpt2")),
        {"task": "kind", "temperature": 2, "seed": 1, "tokens_to_generate": 9},
    )
    results = model.generate(["plum", "otter"], n=3, **options)
    assert results[::3] == model.generate(["plum", "otter"], **options)
    assert len({tuple(x.tokens) for x in results}) == 6
    with pytest.raises(UserError, match="would repeat one answer"):
        model.generate("plum", task="kind", n=2)
    with pytest.raises(UserError, match="n should be"):
        model.generate("plum", n=0, **options)


def test_a_tasks_tensors_are_copies_of_what_it_runs_with(tuned):
    model = load(tuned("gpt2"))
    model.tensors("kind")["embeddings"].zero_()
    virtual = model.tensors("kind")["embeddings"]
    assert torch.equal(model.prompt_embeds("plum", task="kind")[: len(virtual)], virtual)
    assert virtual.any()
    with pytest.raises(UserError, match="Name one of the tasks: kind, echo"):
        model.tensors()
