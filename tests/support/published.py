"""Tiny checkpoints in the forms in which quantised models are published."""

import torch
from safetensors.torch import load_file

from tests.support.models import edit_config, edit_weights


def in_block_fp8(folder, is_chosen=lambda key: True):
    """Blocks of 16 leave a ragged one in each of the tiny models' weights."""
    for key, weight in load_file(folder / "model.safetensors").items():
        is_linear = ".layers." in key and weight.ndim == 2 and not key.endswith(".gate.weight")
        if is_linear and is_chosen(key):
            shape = [-(-size // 16) for size in weight.shape]
            scales = 1 / 64 + torch.rand(shape, generator=torch.Generator().manual_seed(0)) / 64
            codes = (48 * weight).to(torch.float8_e4m3fn)
            edit_weights(folder, {key: codes, f"{key}_scale_inv": scales})
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    return folder


def _words(codes, bits):
    """Packs each row's codes, with the first of a word in its lowest bits."""
    shifted = codes.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(2).to(torch.int32)


def in_integers(folder, method, bits=4, packing=None, is_shuffled=False, group_size=8):
    """Gives the linears random GPTQ or AWQ codes, and returns the weights that those stand for."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for key, weight in load_file(folder / "model.safetensors").items():
        if not (key.endswith("_proj.weight") or (".c_" in key and weight.ndim == 2)):
            continue
        inputs, outputs = weight.shape if ".c_" in key else weight.T.shape
        groups = torch.arange(inputs) // group_size
        if is_shuffled:  # alike for linears that read the same inputs, which experts do not
            order = generator if ".experts." in key else torch.Generator().manual_seed(0)
            groups = groups[torch.randperm(inputs, generator=order)]
        codes = torch.randint(2**bits, (inputs, outputs), generator=generator)
        zeros = torch.randint(2**bits, (inputs // group_size, outputs), generator=generator)
        scales = ((1 + torch.rand(zeros.shape, generator=generator)) / 2 ** (bits + 2)).half()
        values = (codes - zeros[groups]) * scales[groups].float()
        weights[key] = (values if ".c_" in key else values.T).contiguous()
        if method == "awq":
            order = torch.arange(outputs).view(-1, 4, 2).mT.flatten()
            parts = {"qweight": _words(codes[:, order], 4), "qzeros": _words(zeros[:, order], 4)}
        else:
            lowered = zeros if packing == "gptq_v2" else zeros - 1
            parts = {"qweight": _words(codes.T, bits).T.contiguous(), "g_idx": groups.int()}
            parts["qzeros"] = _words(lowered, bits)
        named = {key.replace("weight", name): x for name, x in (parts | {"scales": scales}).items()}
        edit_weights(folder, named | {key: None})
    settings = {"quant_method": method, "bits": bits, "group_size": group_size}
    edit_config(folder, quantization_config=settings | {"checkpoint_format": packing})
    return weights


def in_mxfp4(folder):
    """Gives gpt-oss's experts random codes. Returns the weights that transformers makes of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator, weights = torch.Generator().manual_seed(0), {}
    for key, weight in load_file(folder / "model.safetensors").items():
        if ".experts." in key and weight.ndim == 3:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
            weights[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            edit_weights(folder, {key: None, f"{key}_blocks": blocks, f"{key}_scales": scales})
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return weights
