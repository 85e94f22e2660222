"""Tables that a file unties, and T5's float32 weights in float16, on two ranks."""

import shutil

import pytest

from megatron_ptune import train
from tests.model.loading.test_weight_loading import HEAD, TABLES
from tests.support.any_decoder import load_eager
from tests.support.devices import accelerator_for
from tests.support.models import hold_tables, overflow_float16
from tests.support.parity import Case, assert_same_run
from tests.support.runs import make_config, read_metrics
from tests.support.suites import nightly_except

BACKBONES = {
    "own-head": ("gpt2", lambda folder: hold_tables(folder, TABLES["gpt2"])),
    "only-head": ("llama3", lambda folder: hold_tables(folder, [HEAD])),
    "four-tables": ("t5", lambda folder: hold_tables(folder, TABLES["t5"])),
    "equal-tables": ("t5", lambda folder: hold_tables(folder, TABLES["t5"], equal=True)),
    "float16": ("flan-t5", overflow_float16),
}
LAYOUTS = {
    "tp": ((2, 1, 1), {}),
    "sp": ((2, 1, 1), {"sequence_parallel": True}),
    "pp": ((1, 2, 1), {}),
}
FLOAT16 = {"trainer.precision": "16", "model.native_amp_init_scale": 1024}


@pytest.fixture
def finished(world, tiny, tmp_path):
    """`finished(name, layout)` are the configs of its run, and of one process's in float32."""

    def finished(name, layout):
        model, change = BACKBONES[name]
        backbone = change(shutil.copytree(tiny(model), tmp_path / "backbone"))
        alone = make_config(tmp_path / "alone", backbone, Case(model, "table", (1, 1, 1)).changes)
        train(alone)
        changes = Case(model, "table", *LAYOUTS[layout]).changes
        changes["trainer.accelerator"] = accelerator_for(2)
        if name == "float16":
            changes |= FLOAT16
        world(2).run(split := make_config(tmp_path / "split", backbone, changes))
        return split, alone

    return finished


@pytest.mark.parametrize(
    ("name", "layout"),
    nightly_except(
        ((name, layout) for name in BACKBONES if name != "float16" for layout in LAYOUTS),
        ("only-head", "pp"),
        ("four-tables", "tp"),
    ),
)
def test_a_layout_gives_the_unsharded_answer_and_fingerprint(finished, name, layout):
    assert_same_run(*finished(name, layout))


def test_the_ranks_share_a_table_that_layers_look_up(world, tiny, tmp_path):
    backbone, changes = tiny("any-gemma4_text"), Case("any-gemma4_text", "table", (2, 2, 1)).changes
    config = make_config(tmp_path, backbone, changes | {"trainer.accelerator": accelerator_for(4)})
    world(4).run(config | {"weigh_table": str(tmp_path / "held")})
    counts = [int(file.read_text()) for file in tmp_path.glob("held.*")]
    assert len(counts) == 4
    assert sum(counts) == load_eager(backbone).model.embed_tokens_per_layer.weight.numel()


@pytest.mark.parametrize("layout", nightly_except(LAYOUTS, "sp"))
def test_t5_in_float16_is_near_float32(finished, layout):
    configs = finished("float16", layout)
    for key in ("train_loss", "grad_norm"):
        ours, expected = (read_metrics(config, key)[0] for config in configs)
        assert ours == pytest.approx(expected, rel=1e-2), key
