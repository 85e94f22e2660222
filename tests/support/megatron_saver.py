"""Under torchrun: megatron-core's own models, with options that no fixture has, run and saved.

Each case becomes a Megatron-Bridge folder, with the model's outputs in `expected.safetensors`.
"""

import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import save_file

from megatron_ptune.parallel.megatron_core import TransformerConfig, parallel_state, tensor_parallel
from tests.support.megatron import TOKENIZER

_ROTARY = {"position_embedding_type": "rope"}
_SWIGLU = {"activation_func": "silu", "gated_linear_unit": True}
# A case is the config's settings, the model's arguments, and the saver's options.
CASES = {
    "qwen3": (
        _SWIGLU
        | {"normalization": "RMSNorm", "qk_layernorm": True, "num_query_groups": 2}
        | {"kv_channels": 10, "add_bias_linear": False, "add_qkv_bias": True},
        _ROTARY | {"rotary_base": 500, "share_embeddings_and_output_weights": False},
        {"singleton_local_shards": True},
    ),
    "interleaved": (
        {"qk_layernorm": True, "rotary_interleaved": True, "softmax_scale": 0.7}
        | {"gated_linear_unit": True, "bias_activation_fusion": True},
        _ROTARY | {"rotary_percent": 0.5, "seq_len_interpolation_factor": 3},
        {"non_homogeneous_layers": True},
    ),
    "window": (
        {"window_size": (4, 0), "activation_func": "quick_gelu", "gated_linear_unit": True},
        _ROTARY | {"rope_scaling": True, "rope_scaling_factor": 32.0, "rotary_base": 10**6},
        {},
    ),
    "no-positions": (
        {"apply_query_key_layer_scaling": True, "activation_func": "relu"},
        {"position_embedding_type": "none"},
        {},
    ),
    "gated": (_SWIGLU | {"num_query_groups": 2}, _ROTARY, {}),
    "plain": ({}, {}, {}),
}
# Each adapter's base, and whether a rank's halves of fc1 are saved apart.
ADAPTERS = {
    f"{base}-lora-{'apart' if apart else 'joined'}": (base, apart)
    for base in ("gated", "plain")
    for apart in (True, False)
}
_RANK, _ALPHA = 4, 6


def run_on_a_cpu():
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: nullcontext()
    torch._dynamo.config.disable = True


def randomised(module, seed):
    """Split parameters differ between the ranks, and the others do not."""
    with torch.no_grad():
        for number, (name, parameter) in enumerate(module.named_parameters()):
            is_split = getattr(parameter, "tensor_model_parallel", False)
            torch.manual_seed(1000 * seed + 2 * number + is_split * torch.distributed.get_rank())
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_(0.2 * torch.randn(parameter.shape) + is_gain)
    return module.eval()


def build(settings, arguments):
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    functions = {"gelu": F.gelu, "silu": F.silu, "relu": F.relu, "quick_gelu": quick_gelu}
    config = TransformerConfig(
        **settings | {"activation_func": functions[settings["activation_func"]]},
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    spec = get_gpt_layer_local_spec(
        qk_layernorm=config.qk_layernorm, normalization=config.normalization
    )
    return randomised(GPTModel(config, spec, 128, 64, parallel_output=False, **arguments), 0)


def attach_lora(model, *, apart):
    """As NeMo builds it of megatron-core's linears. Gives the adapters' sharded state."""
    from megatron.core.transformer.mlp import apply_swiglu_sharded_factory

    state, common = {}, {"config": model.config, "init_method": lambda x: x, "bias": False}
    for name, module in list(model.named_modules()):
        is_row = isinstance(module, tensor_parallel.RowParallelLinear)
        if not name.rpartition(".")[2].startswith("linear_"):
            continue
        if is_row:
            down = tensor_parallel.RowParallelLinear(
                module.input_size, _RANK, input_is_parallel=True, skip_bias_add=True, **common
            )
        else:
            down = tensor_parallel.ColumnParallelLinear(
                module.input_size, _RANK, gather_output=True, **common
            )
        up = tensor_parallel.ColumnParallelLinear(
            _RANK, module.output_size, gather_output=is_row, **common
        )
        randomised(torch.nn.Sequential(down, up), 1 + len(state))

        def add(_, inputs, outputs, down=down, up=up):
            return outputs[0] + _ALPHA / _RANK * up(down(inputs[0])[0])[0], outputs[1]

        module.register_forward_hook(add)
        _, _, number, rest = name.split(".", 3)
        offsets = ((0, int(number), model.config.num_layers),)
        for part, linear in {"linear_in": down, "linear_out": up}.items():
            prefix = f"decoder.layers.{rest}.adapter.{part}."
            shard = linear.sharded_state_dict(prefix, offsets, saver_options())[f"{prefix}weight"]
            if apart and part == "linear_out" and rest.endswith("fc1"):
                shard = apply_swiglu_sharded_factory(shard, offsets)
            state[f"{name}.{part}"] = shard
    return state


def saver_options():
    return {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}


def save(folder, model, state, run_config):
    from megatron.core import dist_checkpointing

    iteration = folder / "iter_0000000"
    iteration.mkdir(parents=True, exist_ok=True)
    torch.distributed.barrier()
    dist_checkpointing.save({"model": state}, str(iteration))
    ids = torch.randint(128, (1, 60), generator=torch.Generator().manual_seed(0))
    hidden = torch.ones(1, 1, 60, 60, dtype=torch.bool).triu(1)
    if model.config.window_size:
        hidden = None  # it then makes the window's mask itself
    with torch.no_grad():
        logits = model(ids, torch.arange(60)[None], hidden)
    if torch.distributed.get_rank() == 0:
        save_file({"input_ids.0": ids[0], "logits.0": logits[0]}, folder / "expected.safetensors")
        (folder / "latest_checkpointed_iteration.txt").write_text("0")
        (iteration / "run_config.yaml").write_text(yaml.safe_dump(run_config))
        (iteration / "tokenizer").mkdir()
        shutil.copy(TOKENIZER, iteration / "tokenizer/tokenizer.model")


def main(root):
    from megatron.core.fusions import fused_softmax

    run_on_a_cpu()
    on_gpu = fused_softmax.get_sliding_window_causal_mask
    fused_softmax.get_sliding_window_causal_mask = lambda *x: without_devices(on_gpu, *x)
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(2)
    sizes = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 40, "num_attention_heads": 4}
    for name in CASES | ADAPTERS:
        base, apart = ADAPTERS.get(name, (name, None))
        settings, arguments, options = CASES[base]
        settings = sizes | {"activation_func": "gelu"} | settings
        arguments = {"share_embeddings_and_output_weights": True} | arguments
        model = build(settings, arguments)
        provider = {
            "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
            "activation_func": {"_target_": f"torch.nn.functional.{settings['activation_func']}"},
            "seq_length": 64,
        }
        run_config = {
            "model": settings | arguments | provider,
            "tokenizer": {"tokenizer_type": "SentencePieceTokenizer", "tokenizer_model": "/gone"},
            "peft": None,
        }
        if name in ADAPTERS:
            state = attach_lora(model, apart=apart)
            run_config["peft"] = {"_target_": "megatron.bridge.peft.lora.LoRA", "alpha": _ALPHA}
            run_config["checkpoint"] = {"pretrained_checkpoint": str(root / base)}
        else:
            state = model.sharded_state_dict(metadata=saver_options() | options)
        save(root / name, model, state, run_config)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def without_devices(function, *arguments):
    ones = torch.ones
    with patch("torch.ones", lambda *shape, device, **options: ones(*shape, **options)):
        return function(*arguments)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
