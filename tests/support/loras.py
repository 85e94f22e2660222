"""Random LoRAs that PEFT itself has made."""

import peft
import torch

from tests.support.models import load_reference
from tests.support.processes import ptune

_BESIDE_EXPERTS = r".*\.(self_attn\.._proj|linear_attn\.(in|out)_proj.*)"


def peft_lora(backbone, folder, seed=0, **settings):
    """Returns PEFT's model, which is saved in the folder. By default it adapts all that we can."""
    model = load_reference(backbone)
    has_experts = any("experts" in name for name, _ in model.named_modules())
    usual = {
        "r": 3,
        "lora_alpha": 3,
        "target_modules": _BESIDE_EXPERTS if has_experts else "all-linear",
        "task_type": "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        "fan_in_fan_out": model.config.model_type == "gpt2",
    }
    peer = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in peer.named_parameters():
            if ".lora_" in name:
                parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
    peer.save_pretrained(folder)
    return peer


def imported_lora(backbone, folder, task, seed=0, **settings):
    """Returns the archive of such a LoRA, and PEFT's model."""
    peer = peft_lora(backbone, folder / task, seed, **settings)
    ptune("import", folder / task, "--task", task, "--output", folder / f"{task}.ptune")
    return folder / f"{task}.ptune", peer
