"""A tiny random model of any causal type in transformers, and our results beside its own."""

import io
import sys
from contextlib import ExitStack, redirect_stderr

import torch
import torch.nn.functional as F
import transformers
from transformers.masking_utils import eager_mask
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from megatron_ptune import load
from megatron_ptune.model.backbone import open_backbone
from megatron_ptune.model.families.family import FAMILIES
from megatron_ptune.model.projections import projections
from megatron_ptune.pretrained.text_model import TEXT_TYPES
from tests.support.runs import (
    DEEP,
    KIND_TASK,
    LORA,
    gradients_of,
    make_config,
    make_train_step,
    relative_error,
)
from tests.support.tokenizers import write_tokenizer

# The others are read by a family of our own, or as their text model.
TYPES = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - {*FAMILIES, *TEXT_TYPES, "gpt-sw3"})
NAMED = [
    "gemma4_text",
    "gpt_oss",
    "glm4",
    "glm4_moe",
    "deepseek_v3",
    "olmo3",
    "ministral3",
    "cohere2",
]
TOLERANCE = 1e-4
VOCAB_SIZE = 367

# A config takes those that it has a setting for.
_SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    96: "max_position_embeddings n_positions max_seq_len max_target_positions",
    48: "intermediate_size ffn_dim ffn_hidden_size n_inner decoder_ffn_dim intermediate_size_mlp",
    32: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim",
    24: "shared_intermediate_size shared_expert_intermediate_size dense_intermediate_size "
    "moe_shared_expert_intermediate_size prefix_dense_intermediate_size",
    16: "moe_intermediate_size global_head_dim q_lora_rank kv_lora_rank expert_intermediate_size",
    8: "head_dim qk_nope_head_dim v_head_dim hidden_size_per_layer_input attention_head_dim",
    7: "sliding_window",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_hidden_layers num_layers n_layer decoder_layers num_attention_heads n_head num_heads "
    "attention_heads decoder_attention_heads qk_rope_head_dim rotary_dim",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group first_k_dense_replace num_dense_layers",
    0: "bos_token_id eos_token_id pad_token_id",
}
_SETTINGS = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 3.0,
}
_OWN = {
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "laurel_rank": 4}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 7},
    "youtu": {"pad_token_id": None},  # transformers would zero that token's vector as it loads
    "zaya": {"num_experts_per_tok": 1},
    "gemma4_text": _GEMMA4 | {"num_kv_shared_layers": 2, "enable_moe_block": True},
    "gemma4_unified_text": _GEMMA4,
}


def write_any(folder, model_type, **changes):
    """Writes it with random values in all that a checkpoint holds."""
    usual = transformers.CONFIG_MAPPING[model_type].__dataclass_fields__
    settings = {key: size for key, size in _SETTINGS.items() if key in usual}
    if "kv_lora_rank" in usual:  # latent attention has keys for every head
        settings = settings | {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    settings |= _OWN.get(model_type, {}) | changes
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < 5e6, f"{model_type} has sizes under other names"
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim:
            is_gain = "norm" in key or (tensor.ndim == 1 and "bias" not in key)
            tensor.copy_(0.2 * torch.randn(tensor.shape, generator=generator) + is_gain)
            if "q_norm" in key and model_type.startswith("gemma4"):  # which scales no score
                tensor *= 0.3
    with redirect_stderr(io.StringIO()):
        model.save_pretrained(folder)
    write_tokenizer(folder, "tokenizer.json")
    return folder


def load_eager(folder):
    with redirect_stderr(io.StringIO()):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
        )
    return model.requires_grad_(False)


def assert_equals_transformers(folder, backbone):
    """The gradients of a prompt, a prefix and an adapter, and greedy tokens with their logits."""
    assert_gradients_equal(folder / "prompt", backbone, {"model.lora": LORA["model.lora"]})
    assert_gradients_equal(folder / "prefix", backbone, DEEP)
    assert_greedy_equals(backbone)


def assert_gradients_equal(folder, backbone, changes, reference=None):
    """transformers runs each row alone, and we pack them behind their shared start."""
    task = KIND_TASK | {"answer_only_loss": False}
    if open_backbone(str(backbone)).architecture.is_all_windowed and changes == DEEP:
        task["visible_beyond_window"] = False
    config = make_config(folder, backbone, changes | {"model.data.add_bos": False}, [task])
    plan, train_step = make_train_step(config)
    rows, leaves = plan.data.training.rows[:4], train_step.table(step=1).as_leaves()
    generator = torch.Generator().manual_seed(0)
    for tensor in leaves.tensors:  # an adapter's B starts as zero
        tensor.data += 0.1 * torch.randn(tensor.shape, generator=generator)
    loss = train_step.runner.backward(train_step.runner.prepare(rows, len(rows)), leaves, 1.0)

    arrays = {name: x.detach().clone().requires_grad_() for name, x in leaves["kind"].items()}
    model, architecture = load_eager(reference or backbone), plan.backbone.architecture
    losses = (_their_loss(model, architecture, arrays, row) for row in rows)
    expected = sum(losses) / sum(row.num_targets for row in rows)
    expected.backward()
    assert abs(loss.item() / expected.item() - 1) < TOLERANCE
    ours = gradients_of(leaves)["kind"]
    for kind in {name.partition("_")[0] for name in arrays}:
        names = [name for name in arrays if name.startswith(kind)]
        found = torch.cat([ours[name].flatten() for name in names])
        wanted = torch.cat([arrays[name].grad.flatten() for name in names])
        assert relative_error(found, wanted) < TOLERANCE, kind


def _their_loss(model, architecture, arrays, row):
    ids = torch.tensor(row.decoder_ids).long()
    length = int((ids < 0).sum())
    with ExitStack() as hooks:
        if "embeddings" in arrays:

            def prompted(_, __, vectors):
                return torch.cat([arrays["embeddings"][None], vectors[:, length:]], dim=1)

            hooks.enter_context(model.get_input_embeddings().register_forward_hook(prompted))
        else:
            _put_prefix(model, arrays, length)
        for projection in projections(architecture):
            a, b = map(arrays.get, projection.array_names)
            if a is not None:
                linear = model.get_submodule(projection.parts[0].source.keys[0][: -len(".weight")])
                hook = linear.register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a.T @ b.T)
                hooks.enter_context(hook)
        logits = model(input_ids=ids.clamp(min=0)[None], use_cache=False).logits[0]
    places = torch.tensor(row.target_positions).long()
    return F.cross_entropy(logits[places], ids[places + 1], reduction="sum")


def _put_prefix(model, arrays, length):
    """Has the model's own eager attention see the prefix in place of the first tokens' keys."""
    keys_seen = []

    def attend(module, query, key, value, *rest, **options):
        keys_seen.append(key)
        layer = next(number for number, seen in enumerate(keys_seen) if seen is key)
        prefix = arrays[f"keys_values_{layer}"].permute(1, 2, 0, 3)
        key, value = (
            torch.cat([own[None, :, :, : x.shape[3]], x[:, :, length:]], dim=2)
            for own, x in zip(prefix, (key, value), strict=True)
        )
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, *rest, **options)

    transformers.AttentionInterface.register("prefixed", attend)
    transformers.AttentionMaskInterface.register("prefixed", eager_mask)
    model.config._attn_implementation = "prefixed"


def assert_greedy_equals(backbone, model=None):
    texts = ["the old cat is", "the old cat was a", "a"]
    ours = load(backbone=backbone).generate(
        texts, tokens_to_generate=10, min_tokens_to_generate=0, compute_logprob=True
    )
    model = model or load_eager(backbone)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(backbone)
    for text, result in zip(texts, ours, strict=True):
        ids = torch.tensor([[*tokenizer.encode(text), *result.tokens]])
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, -len(result.tokens) :]
        assert logits.argmax(1).tolist() == result.tokens
        logprobs = logits.log_softmax(1).amax(1)
        error = (torch.tensor(result.logprobs) - logprobs).abs().max()
        assert error < TOLERANCE * logits.abs().max()
