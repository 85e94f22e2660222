"""Every causal model type in transformers gives its results, or is refused."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.olmo2 import modeling_olmo2

from megatron_ptune import UserError, load, train
from megatron_ptune.model.backbone import open_backbone
from megatron_ptune.model.families.generic import description
from megatron_ptune.training.check.memory import estimate_memory
from tests.support.any_decoder import (
    NAMED,
    TYPES,
    assert_equals_transformers,
    assert_gradients_equal,
    assert_greedy_equals,
    load_eager,
    write_any,
)
from tests.support.models import edit_config, edit_weights
from tests.support.oracles import assert_float16_is_near_float32
from tests.support.processes import ROOT
from tests.support.runs import (
    DEEP,
    LORA,
    loss_and_gradient,
    make_config,
    make_plan,
    make_train_step,
)
from tests.support.suites import nightly_except
from tests.support.tokenizers import write_tokenizer

_PAGE = (ROOT / "docs/backbones.md").read_text(encoding="utf-8")
LISTED = re.findall(r"`([\w-]+)`", _PAGE.partition("<!-- types -->")[2].partition("<!--")[0])
UNLISTED = [name for name in TYPES if name not in LISTED]


@pytest.fixture
def fresh_descriptions():
    """For a test that changes transformers' code."""
    description._architecture.cache_clear()
    yield
    description._architecture.cache_clear()


def test_the_manual_lists_seventy_types_that_transformers_has():
    assert len(LISTED) >= 70
    assert set(LISTED) <= set(TYPES)


@pytest.mark.parametrize(
    "model_type", nightly_except(LISTED, *NAMED, "apertus", "jetmoe", "phi", "qwen2_moe")
)
def test_a_listed_type_equals_transformers(tiny, tmp_path, model_type):
    backbone = tiny(f"any-{model_type}")
    assert_equals_transformers(tmp_path, backbone)
    plan, train_step = make_train_step(
        make_config(tmp_path, backbone, {"trainer.precision": "bf16"})
    )
    assert loss_and_gradient(train_step, plan.data.training.rows[:2])[1].isfinite().all()


@pytest.mark.parametrize(
    "model_type", nightly_except(UNLISTED, "bart", "deepseek_v32", "qwen3_next", "rwkv")
)
def test_any_other_type_is_refused(tmp_path, model_type):
    try:
        write_any(tmp_path, model_type)
    except Exception:  # its sizes have names of their own, so it is tried at its default ones
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        write_tokenizer(tmp_path, "tokenizer.json")
    with pytest.raises(UserError, match=r"cannot run here|rearranges"):
        load(backbone=tmp_path)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("gemma4", "gemma4_text"),
        ("gemma4_unified", "gemma4_unified_text"),
        ("mistral3", "ministral3"),
    ],
)
def test_a_multimodal_model_gives_its_text_model(tiny, tmp_path, outer, inner):
    text = load_eager(tiny(f"any-{inner}"))
    tower = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    pixtral = {"vision_config": tower | {"model_type": "pixtral", "num_attention_heads": 2}}
    config = transformers.AutoConfig.for_model(
        outer, text_config=text.config.to_dict(), **(pixtral if outer == "mistral3" else {})
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    write_tokenizer(tmp_path, "tokenizer.json")
    assert_greedy_equals(tmp_path, whole.eval())


def leak(hidden):
    return hidden + 0.1 * hidden.roll(1, dims=1)


@pytest.mark.usefixtures("fresh_descriptions")
@pytest.mark.parametrize("layer", [0, 17, 39])
def test_the_proof_finds_one_layer_that_mixes_neighbours(tmp_path, monkeypatch, layer):
    backbone = write_any(tmp_path, "olmo2", num_hidden_layers=40)
    forward = modeling_olmo2.Olmo2Attention.forward

    def leaking(self, hidden_states, *rest, **options):
        states = leak(hidden_states) if self.layer_idx == layer else hidden_states
        return forward(self, states, *rest, **options)

    monkeypatch.setattr(modeling_olmo2.Olmo2Attention, "forward", leaking)
    with pytest.raises(UserError, match=r"with packed rows, it is .*% off"):
        load(backbone=backbone)


@pytest.mark.usefixtures("fresh_descriptions")
def test_the_proof_finds_positions_that_depend_on_the_batch(tiny, monkeypatch):
    forward = modeling_olmo2.Olmo2RotaryEmbedding.forward

    def stretching(self, states, position_ids):
        return forward(self, states, position_ids / (1 + (position_ids.max() > 64)))

    monkeypatch.setattr(modeling_olmo2.Olmo2RotaryEmbedding, "forward", stretching)
    with pytest.raises(UserError, match="off transformers' own pass"):
        load(backbone=tiny("any-olmo2"))


def test_longrope_is_held_to_its_first_context(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope |= {"original_max_position_embeddings": 48, "rope_theta": 100.0, "factor": 2.0}
    backbone = write_any(tmp_path, "olmo2", rope_parameters=rope)
    assert open_backbone(str(backbone)).architecture.max_positions == 48
    assert_greedy_equals(backbone)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "newcomer"}, "has no such decoder"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}, "own code is never run"),
        ({"num_hidden_layers": 10**9}, "a number up to 1,000"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"is_causal": False}, "neither causal nor a sliding window"),
        ({"intermediate_size": 40}, "but its config calls for"),
        ({"num_hidden_layers": 3}, "which its config has no place for"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(copy_of, changes, named):
    edit_config(folder := copy_of("any-olmo2"), **changes)
    with pytest.raises(UserError, match=named):
        load(backbone=folder)


def test_no_code_that_a_checkpoint_names_is_run(tiny, copy_of):
    folder = copy_of("any-olmo2")
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation"], "someone/kernel")
    edit_config(folder, auto_map={"AutoModelForCausalLM": "mine.Olmo2ForCausalLM"}, **kernels)
    assert_greedy_equals(folder, load_eager(tiny("any-olmo2")))
    assert not (folder / "ran").exists()


def test_stacked_experts_are_the_same_backbone_and_a_draft_layer_is_skipped(tiny, tmp_path):
    apart, stacked = tiny("any-deepseek_v3"), tmp_path / "stacked"
    shutil.copytree(apart, stacked)
    load_eager(apart).save_pretrained(stacked, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    edit_config(stacked, num_nextn_predict_layers=1)
    edit_weights(stacked, {"model.layers.4.eh_proj.weight": torch.ones(2, 2)})
    archive = train(make_config(tmp_path, apart))
    assert load(archive, [f"model.language_model_path={stacked}"]).tasks


@pytest.mark.parametrize("method", [DEEP, {"model.lora": LORA["model.lora"]}])
def test_recomputing_groups_of_layers_that_share_keys(tiny, tmp_path, method):
    settings = {"granularity": "full", "method": "uniform", "num_layers": 2}
    changes = {f"model.activations_checkpoint_{key}": x for key, x in settings.items()}
    assert_gradients_equal(tmp_path, tiny("any-gemma4_text"), method | changes)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt_oss", "opt"])
def test_half_precision_is_near_float32(tmp_path, model_type):
    """Each token has all the experts, since rounding would turn a router's near ties."""
    changes = {} if model_type == "opt" else {"num_experts_per_tok": 6}
    assert_float16_is_near_float32(tmp_path, write_any(tmp_path / "model", model_type, **changes))


def test_what_needs_our_own_layers_is_refused(tiny, tmp_path):
    changes = {"model.activations_checkpoint_granularity": "selective"}
    with pytest.raises(UserError, match="not implemented for transformers' layers"):
        make_plan(make_config(tmp_path, tiny("any-olmo2"), changes))


@pytest.mark.parametrize(
    ("model_type", "key", "ranks", "named"),
    [
        ("opt", "tensor", 2, "no plan for TP of OPTForCausalLM"),
        ("opt", "pipeline", 2, "no plan for PP of OPTForCausalLM"),
        ("gemma4_text", "pipeline", 3, "last layers share keys"),
    ],
)
def test_a_layout_without_a_plan_is_refused(tiny, tmp_path, model_type, key, ranks, named):
    changes = {f"model.{key}_model_parallel_size": ranks, "trainer.devices": ranks}
    with pytest.raises(UserError, match=named):
        make_plan(make_config(tmp_path, tiny(f"any-{model_type}"), changes))


def test_the_start_up_line_names_the_path(tiny, tmp_path, caplog):
    train(make_config(tmp_path, tiny("any-olmo2")))
    assert "transformers' Olmo2ForCausalLM, torch matmul" in caplog.text


def test_the_estimate_counts_a_table_that_layers_look_up(tmp_path):
    backbone = write_any(tmp_path / "model", "gemma4_text", hidden_size_per_layer_input=64)
    (stage,) = estimate_memory(make_plan(make_config(tmp_path, backbone)), 4, on_gpu=True)
    assert stage.weights == pytest.approx(4 * load_eager(backbone).num_parameters(), rel=0.02)
