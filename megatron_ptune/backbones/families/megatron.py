"""NeMo 1.x's legacy Megatron GPT and T5. An absent key has NeMo's default."""

from dataclasses import replace

from megatron_ptune.backbones.families.settings import Settings
from megatron_ptune.pretrained.nemo.nemo_file import CONFIG
from megatron_ptune.pretrained.nemo.nemo_tokenizer import is_t5
from megatron_ptune.pretrained.protocol import Pretrained
from megatron_ptune.specs.architecture import (
    Activation,
    Architecture,
    LearnedPositions,
    RelativePositions,
    RotaryPositions,
    Source,
    WeightMap,
)
from megatron_ptune.tokenization.tokenizer import Tokenizer

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "geglu": "gelu",
    "reglu": "relu",
    "swiglu": "silu",
    "squared-relu": "relu_squared",
}


def describe(archive: Pretrained) -> Architecture:
    config = archive.config
    if "bert" in str(config.get("target")).lower() or "bert_binary_head" in config:
        raise archive.folder.error("this is a Megatron-BERT, which cannot be read yet")
    if "task_templates" in config or "peft" in config:
        raise archive.folder.error(
            "this holds prompts. Give it as model.restore_path, or as ARCHIVE"
        )
    encoder, decoder = (
        _describe_stack(
            archive, Settings(archive.folder.name, config | (config.get(stack) or {}), CONFIG)
        )
        for stack in ("encoder", "decoder")
    )
    if not is_t5(config):
        return decoder
    if unlike := [
        k for k, x in vars(encoder).items() if x != vars(decoder)[k] and k != "decoder_layers"
    ]:
        raise archive.folder.error(
            f"its encoder and decoder differ in {unlike[0]}, which is not implemented"
        )
    special = archive.tokenizer().special
    return replace(
        decoder,
        encoder_layers=encoder.decoder_layers,
        tied_head=config.get("share_decoder_tokens_head_embeddings", True),
        head_bias=config.get("tokens_head_bias", True),
        decoder_start=special.pad if special.bos is None else special.bos,
    )


def _describe_stack(archive: Pretrained, settings: Settings) -> Architecture:
    settings.require(
        mcore_gpt=False,
        mcore_t5=False,
        arch="transformer",
        attention_type="multihead",
        multi_query_attention=False,
        headscale=False,
        num_moe_experts=1,
        relative_position_bias_self_attention_only=True,
        share_token_embeddings=True,
        seq_len_interpolation_factor=1,
        virtual_pipeline_model_parallel_size=1,
    )
    hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_size = settings.size("kv_channels", hidden_size // heads)
    norm = settings.choice("normalization", "layernorm", "layernorm1p", "rmsnorm")
    activation = settings.choice(
        "activation", *_ACTIVATIONS, "fast-geglu", "fast-reglu", "fast-swiglu"
    )
    function, bias = _ACTIVATIONS[activation.removeprefix("fast-")], settings.get("bias", True)
    is_fused = bias and settings.get(
        "bias_activation_fusion", settings.get("bias_gelu_fusion", True)
    )
    if settings.get("openai_gelu") or (function == "gelu" and is_fused):
        function = "gelu_tanh"
    normalises = settings.get("normalize_attention_scores", True)
    # The padding is kept: it takes part in NeMo's softmax, so the loss would change without it.
    multiple = settings.size("make_vocab_size_divisible_by", 128) * archive.saved_layout.tensor
    padded = -(-Tokenizer(archive.tokenizer()).size // multiple) * multiple
    return Architecture(
        family="megatron",
        vocab_size=settings.size("override_vocab_size", padded),
        hidden_size=hidden_size,
        ffn_size=settings.size("ffn_hidden_size", 4 * hidden_size),
        heads=heads,
        key_heads=heads,
        head_size=head_size,
        decoder_layers=settings.size("num_layers"),
        max_positions=settings.size("max_position_embeddings", settings.get("encoder_seq_length")),
        positions=_positions(settings),
        norm="rms" if norm == "rmsnorm" else "layer",
        norm_epsilon=float(settings.get("layernorm_epsilon", 1e-5)),
        norms_after=settings.choice("transformer_block_type", "pre_ln", "post_ln") == "post_ln",
        activation=function,
        gated=activation.endswith("glu"),
        input_bias=bias,
        output_bias=bias,
        ffn_bias=bias,
        attention_scale=head_size**-0.5 if normalises else 1.0,
        # It divides the scores by the layer's number only when it normalises them, but always
        # multiplies them and their bias by it afterwards.
        scores_grow=settings.get("apply_query_key_layer_scaling", True) and not normalises,
        bias_grows=settings.get("apply_query_key_layer_scaling", True),
        tied_head=settings.get("share_embeddings_and_output_weights", True),
    )


def _positions(settings: Settings) -> LearnedPositions | RotaryPositions | RelativePositions:
    other = "relative" if is_t5(settings.values) else "rope"
    match settings.choice("position_embedding_type", "learned_absolute", other):
        case "rope":
            base, share = settings.get("rotary_base", 10_000), settings.get("rotary_percentage", 1)
            return RotaryPositions(float(base), share=share)
        case "relative":
            return RelativePositions(
                settings.size("relative_attention_num_buckets", 32),
                settings.size("relative_attention_max_distance", 128),
            )
    return LearnedPositions()


def weight_map(architecture: Architecture) -> WeightMap:
    """In the names of `NemoWeights`."""
    is_t5, encoder_layers = architecture.has_encoder, architecture.encoder_layers
    first, last = ("encoder_embedding", "decoder") if is_t5 else ("embedding", "encoder")
    words, head = f"{first}.word_embeddings", "tokens_head" if is_t5 else "output_layer"
    relative = "relative_position_embedding"
    modules = {
        "embedding": [words],
        "encoder_positions.table": ["encoder_embedding.position_embeddings"],
        "decoder_positions.table": [f"{'decoder_' if is_t5 else ''}embedding.position_embeddings"],
        "encoder_norm": ["encoder.final_layernorm"],
        "final_norm": [f"{last}.final_layernorm"],
    }
    for layer in range(architecture.num_layers):
        crosses = is_t5 and layer >= encoder_layers
        theirs = (
            f"decoder.layers.{layer - encoder_layers}" if crosses else f"encoder.layers.{layer}"
        )
        for ours, names in _layer_names(architecture, crosses).items():
            modules[f"layers.{layer}.{ours}"] = [f"{theirs}.{name}" for name in names]
    return {
        "head.weight": [Source(f"{words if architecture.tied_head else head}.weight")],
        "head_bias.weight": [Source("tokens_head.bias")],
        "encoder_bias.weight": [Source(f"encoder_{relative}.{relative}.weight", transposed=True)],
        "decoder_bias.weight": [Source(f"decoder_{relative}.{relative}.weight", transposed=True)],
    } | {
        f"{ours}.{kind}": [Source(f"{name}.{kind}") for name in names]
        for ours, names in modules.items()
        for kind in ("weight", "bias")
    }


def _layer_names(architecture: Architecture, crosses: bool) -> dict[str, list[str]]:
    cross_norm, ffn_norm = "post_inter_attention_layernorm", "post_attention_layernorm"
    if crosses and not architecture.norms_after:
        cross_norm, ffn_norm = ffn_norm, cross_norm
    names = {
        "attention.norm": ["input_layernorm"],
        "cross_attention.norm": [cross_norm],
        "ffn.norm": [ffn_norm],
        "ffn.up": ["mlp.dense_h_to_4h", "mlp.dense_h_to_4h_2"][: 1 + architecture.gated],
        "ffn.down": ["mlp.dense_4h_to_h"],
    }
    for ours, theirs in (("attention", "self_attention"), ("cross_attention", "inter_attention")):
        names[f"{ours}.query"] = [f"{theirs}.query"]
        names[f"{ours}.key_value"] = [f"{theirs}.key", f"{theirs}.value"]
        names[f"{ours}.output"] = [f"{theirs}.dense"]
    return names
