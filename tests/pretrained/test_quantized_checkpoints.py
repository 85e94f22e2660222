"""Files that the quantising libraries write, beside what those libraries make of them."""

import json
import shutil

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from megatron_ptune import UserError, load, train
from megatron_ptune.kernels.linear.quantized import QuantizedRows
from megatron_ptune.kernels.linear.row_sums import RowTable
from megatron_ptune.model.layers.tensor_parallel import ExpertLinear, FrozenLinear
from megatron_ptune.training.check.memory import estimate_memory
from tests.support.any_decoder import assert_gradients_equal, load_eager
from tests.support.engines import exported
from tests.support.megatron import outputs, stage_of
from tests.support.models import edit_config, edit_weights, load_reference, write_model
from tests.support.published import in_block_fp8, in_integers, in_mxfp4
from tests.support.runs import LORA, make_config, make_plan, records, relative_error

IDS = torch.arange(5, 25)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("source"), "llama3", **SIZES)


def error_of(folder, reference, overrides=()):
    with torch.no_grad():
        expected = reference(IDS[None]).logits[0]
    return relative_error(outputs(stage_of(folder, overrides), IDS), expected)


def layer_linears(model):
    return {k: x for k, x in model.named_modules() if k.endswith("_proj")}


def kinds_with_fused_products(folder):
    linears = [x for x in stage_of(folder).modules() if isinstance(x, FrozenLinear)]
    held = [x.matrix.rows for x in linears if isinstance(x.matrix.rows, QuantizedRows | RowTable)]
    return {"int8" if isinstance(rows, RowTable) else rows.kind for rows in held}


def assert_stays_small(folder, bits):
    """It holds codes of that size, whose values are those of the expanded ones."""
    small, expanded = (
        load(backbone=folder, overrides=x) for x in ([], ["model.quantization=none"])
    )
    stages = (model.predictor.model.stage.modules() for model in (small, expanded))
    pairs = [x for x in zip(*stages, strict=True) if isinstance(x[0], FrozenLinear | ExpertLinear)]
    assert pairs
    for ours, theirs in pairs:
        values = theirs.matrix.dense()
        assert ours.matrix.rows.codes.nbytes == values.numel() * bits // 8
        assert ours.matrix.dense().equal(values)
        assert not hasattr(theirs.matrix, "rows")


@pytest.mark.parametrize(
    ("name", "kind", "nested"),
    [("llama", "nf4", True), ("llama", "fp4", False), ("gpt2", "nf4", False)],
)
def test_bitsandbytes_4_bit(source, tiny, tmp_path, name, kind, nested):
    source = tiny("gpt2") if name == "gpt2" else source
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=settings, device_map="cpu", dtype=torch.float32
    )
    model.save_pretrained(folder := shutil.copytree(source, tmp_path / "saved"))
    reference = model.dequantize(torch.float32).eval()
    assert error_of(folder, reference) < 1e-4
    assert_stays_small(folder, bits=4)
    if (name, kind) == ("llama", "nf4"):  # these have fused products, and round to themselves
        assert kinds_with_fused_products(folder) == {"nf4"}
        assert error_of(folder, reference, ["model.quantization=nf4"]) < 1e-4


def test_block_fp8(source, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer = Fp8Quantize(type("Quantizer", (), {"quantization_config": settings})())
    folder = shutil.copytree(source, tmp_path / "saved")
    for name, linear in layer_linears(load_reference(source)).items():
        edit_weights(folder, quantizer.convert({f"{name}.weight": [linear.weight.detach()]}))
    edit_config(folder, quantization_config=settings.to_dict())
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    assert error_of(source, reference) > 1e-3
    assert error_of(folder, reference) < 1e-4
    assert_stays_small(folder, bits=8)


@pytest.mark.parametrize("name", ["qwen3-moe", "neox", "phi3"])
def test_experts_and_joined_projections_stay_small(copy_of, name):
    folder = in_block_fp8(copy_of(name))
    assert_stays_small(folder, bits=8)
    options = {"tokens_to_generate": 3, "compute_logprob": True}
    (small,), (expanded,) = (
        load(backbone=folder, overrides=x).generate(["a dog"], **options)
        for x in ([], ["model.quantization=none"])
    )
    assert small.logprobs == pytest.approx(expanded.logprobs, abs=1e-5)


def test_a_projection_that_was_left_unquantised_stays_so(copy_of):
    folder = in_block_fp8(copy_of("llama3"), lambda key: "k_proj" not in key and "o_p" not in key)
    small, expanded = (outputs(stage_of(folder, x), IDS) for x in ([], ["model.quantization=none"]))
    assert relative_error(small, expanded) < 1e-6


def test_a_prompt_is_the_same_on_small_and_expanded_weights(copy_of, tmp_path, caplog):
    folder, expand = in_block_fp8(copy_of("llama3")), ["model.quantization=none"]
    config = make_config(tmp_path, folder)
    archive = train(config, expand)
    (small,), (expanded,) = (
        load(archive, x).generate(records(1), compute_logprob=True) for x in ([], expand)
    )
    assert small.logprobs == pytest.approx(expanded.logprobs, abs=1e-5)
    assert "tuned through" not in caplog.text
    train(config, ["trainer.max_steps=4"])  # it is the same run


def test_check_counts_the_published_size(source, tmp_path):
    folder = in_block_fp8(shutil.copytree(source, tmp_path / "saved"))
    modules = list(stage_of(folder).modules())
    rows = [x.matrix.rows for x in modules if isinstance(x, FrozenLinear)]
    held = sum(x.codes.nbytes + x.scales.nbytes for x in rows)
    saved = 4 * sum(x.codes.numel() for x in rows) - held
    small, expanded = (
        estimate_memory(make_plan(make_config(tmp_path, folder, x)), 4, on_gpu=False)[0].weights
        for x in ({}, {"model.quantization": "none"})
    )
    one_expanded = 4 * 2 * SIZES["hidden_size"] * SIZES["intermediate_size"]
    assert expanded - small == pytest.approx(saved - one_expanded, rel=0.03)


@pytest.mark.parametrize(
    ("format_name", "scheme"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16}),
        (
            "pack-quantized",
            {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
        ),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [16, 32]}),
    ],
)
def test_compressed_tensors(source, tmp_path, format_name, scheme):
    model, reference = load_reference(source), load_reference(source)
    groups = {"layers": {"targets": ["Linear"], "weights": scheme}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, linear in layer_linears(model).items():
        weight, arguments = linear.weight.detach(), linear.quantization_scheme.weights
        rows, columns = (*linear.weight_scale.shape, 1)[:2]
        blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
        scale, zero = (x.view(linear.weight_scale.shape) for x in (scale, zero))
        linear.weight_scale.data = scale
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data = zero
        reference.get_submodule(name).weight.data = fake_quantize(weight, scale, zero, arguments)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format_name)
    compressor.compress_model(model)
    model.save_pretrained(folder := shutil.copytree(source, tmp_path / "saved"))
    compressor.update_config(folder)
    assert error_of(source, reference) > 1e-3
    assert error_of(folder, reference) < 1e-4
    assert_stays_small(folder, bits=scheme.get("num_bits", 8))
    assert bool(kinds_with_fused_products(folder)) == (scheme["strategy"] in ("channel", "tensor"))

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=settings | {"quantization_status": "frozen"})
    assert error_of(folder, reference) < 1e-4
    if format_name == "int-quantized":
        edit_weights(folder, {f"{name}.weight": weight})
        with pytest.raises(UserError, match="has scales, but was not saved compressed"):
            load(backbone=folder)


def test_scales_that_are_stored_as_exponents(source, tmp_path):
    folder, reference = shutil.copytree(source, tmp_path / "saved"), load_reference(source)
    for name, linear in layer_linears(reference).items():
        codes = (64 * linear.weight.detach()).to(torch.float8_e4m3fn)
        exponents = torch.full([x // 32 for x in codes.shape], 127 - 6, dtype=torch.uint8)
        edit_weights(folder, {f"{name}.weight": codes, f"{name}.weight_scale_inv": exponents})
        linear.weight.data = codes.float() / 64
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
    edit_config(folder, quantization_config=settings)
    assert error_of(folder, reference) < 1e-4


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "quant_method: 'hqq'"),
        ({"quant_method": "gptq", "bits": 3}, "bits: 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "format": "dense"}, "format: 'dense'"),
    ],
)
def test_other_forms_are_refused_by_name(copy_of, settings, named):
    edit_config(folder := copy_of("llama3"), quantization_config=settings)
    with pytest.raises(UserError, match=named):
        load(backbone=folder)


def with_reference(backbone, folder, quantize):
    """Returns a quantised copy, and transformers' model with the values that its codes have."""
    packed, plain = (shutil.copytree(backbone, folder / name) for name in ("packed", "plain"))
    edit_weights(plain, quantize(packed))
    return packed, plain


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama3", {"method": "gptq"}),
        ("llama3", {"method": "gptq", "bits": 8, "packing": "gptq_v2"}),
        ("llama3", {"method": "awq", "group_size": 4}),
        ("gpt2", {"method": "gptq", "is_shuffled": True}),
        ("any-olmo3", {"method": "gptq", "is_shuffled": True}),
        ("any-glm4_moe", {"method": "awq"}),
    ],
)
def test_gptq_and_awq_stay_in_their_codes(tiny, tmp_path, name, settings):
    backbone = write_model(tmp_path / "wide", name, **SIZES) if name == "llama3" else tiny(name)
    packed, plain = with_reference(backbone, tmp_path, lambda x: in_integers(x, **settings))
    assert error_of(packed, load_eager(plain)) < 1e-4
    assert_stays_small(packed, settings.get("bits", 4))


def test_experts_in_activation_order_stay_in_their_codes(tiny, tmp_path):
    packed, plain = with_reference(
        tiny("any-glm4_moe"), tmp_path, lambda x: in_integers(x, "gptq", is_shuffled=True)
    )
    assert_gradients_equal(tmp_path / "step", packed, {"model.lora": LORA["model.lora"]}, plain)
    experts = [x for x in stage_of(packed).modules() if isinstance(x, ExpertLinear)]
    held = [sum(part.codes.nbytes for part in x.matrix.rows.parts) for x in experts]
    assert held == [x.weight.numel() // 2 for x in experts] != []
    assert experts[0].matrix.dense().numel() == experts[0].weight.numel()


def test_awq_is_read_as_compressed_tensors_converts_it(source, tmp_path):
    packed = shutil.copytree(source, tmp_path / "packed")
    in_integers(packed, "awq")
    converter, converted = AutoAWQConverter(group_size=8), shutil.copytree(packed, tmp_path / "ct")
    tensors = converter.process(load_file(packed / "model.safetensors"))
    save_file({k: x.contiguous() for k, x in tensors.items()}, converted / "model.safetensors")
    edit_config(
        converted, quantization_config=converter.update_config(None).model_dump(mode="json")
    )
    ours, theirs = (outputs(stage_of(folder), IDS) for folder in (packed, converted))
    assert relative_error(ours, theirs) < 1e-6


def test_a_gptq_checkpoint_without_its_scales_is_refused(source, tmp_path):
    in_integers(packed := shutil.copytree(source, tmp_path / "packed"), "gptq")
    edit_weights(packed, {"model.layers.0.mlp.up_proj.scales": None})
    with pytest.raises(UserError, match=r"up_proj\.weight does not fit its quantization_config"):
        load(backbone=packed)


def test_mxfp4_experts_stay_in_their_codes_train_and_export(tmp_path):
    backbone = write_model(tmp_path / "whole", "any-gpt_oss", intermediate_size=64)
    packed, plain = with_reference(backbone, tmp_path, in_mxfp4)
    assert_gradients_equal(tmp_path / "step", packed, {"model.lora": LORA["model.lora"]}, plain)
    experts = [x for x in stage_of(packed).modules() if isinstance(x, ExpertLinear)]
    assert {2 * x.matrix.rows.codes.nbytes / x.weight.numel() for x in experts} == {1}
    unchanged = train(make_config(tmp_path, packed, LORA | {"model.optim.lr": 1e-12}))
    assert error_of(packed, load_eager(exported(unchanged, tmp_path / "hf"))) < 1e-4


@pytest.mark.parametrize("name", ["mlp.act.scales", "mlp.experts.down_proj_scale_inv"])
def test_scales_that_would_go_unused_are_refused(source, tmp_path, name):
    in_integers(packed := shutil.copytree(source, tmp_path / "packed"), "awq")
    edit_weights(packed, {f"model.layers.0.{name}": torch.ones(4)})
    with pytest.raises(UserError, match=f"{name}, which are not implemented"):
        load(backbone=packed)
