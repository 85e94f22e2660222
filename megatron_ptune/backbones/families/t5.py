"""T5, T5 v1.1 and Flan-T5."""

from megatron_ptune.backbones.families.settings import Settings
from megatron_ptune.specs.architecture import Architecture, RelativePositions, Source, WeightMap


def describe(settings: Settings) -> Architecture:
    settings.require(is_encoder_decoder=True)
    hidden_size, heads = settings.size("d_model"), settings.size("num_heads")
    encoder_layers = settings.size("num_layers")
    ffn = settings.get("feed_forward_proj", "relu")
    activation = "gelu_new" if ffn == "gated-gelu" else ffn.removeprefix("gated-")
    # transformers 5 saves every T5 as tied, and marks v1.1 by scale_decoder_outputs instead.
    tied = settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings", True))
    return Architecture(
        family="t5",
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        ffn_size=settings.size("d_ff"),
        heads=heads,
        key_heads=heads,
        head_size=settings.size("d_kv", 64),
        encoder_layers=encoder_layers,
        decoder_layers=settings.size("num_decoder_layers", encoder_layers),
        max_positions=settings.size("n_positions", 512),
        positions=RelativePositions(
            settings.size("relative_attention_num_buckets", 32),
            settings.size("relative_attention_max_distance", 128),
        ),
        norm="rms",
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-6),
        activation=settings.activation(
            "feed_forward_proj", settings.get("dense_act_fn", activation)
        ),
        gated=ffn.startswith("gated-"),
        attention_scale=1.0,
        tied_head=settings.get("tie_word_embeddings", True),
        head_scale=hidden_size**-0.5 if tied else 1.0,
        decoder_start=settings.get("decoder_start_token_id", settings.get("pad_token_id", 0)),
    )


def weight_map(architecture: Architecture) -> WeightMap:
    shared = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    bias = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    weights = {
        "embedding.weight": [Source(*shared)],
        # A file that claims a tied head may still have one of its own, which then wins.
        "head.weight": [Source("lm_head.weight", *(shared if architecture.tied_head else ()))],
        "encoder_bias.weight": [Source(f"encoder.{bias}", transposed=True)],
        "decoder_bias.weight": [Source(f"decoder.{bias}", transposed=True)],
        "encoder_norm.weight": [Source("encoder.final_layer_norm.weight")],
        "final_norm.weight": [Source("decoder.final_layer_norm.weight")],
    }
    attention = {"query": ["q"], "key_value": ["k", "v"], "output": ["o"]}
    ffn = {"up": ["wi_0", "wi_1"] if architecture.gated else ["wi"], "down": ["wo"]}
    for layer in range(architecture.num_layers):
        sublayers = [("attention", "SelfAttention", attention), ("ffn", "DenseReluDense", ffn)]
        block = f"encoder.block.{layer}"
        if layer >= architecture.encoder_layers:
            sublayers.insert(1, ("cross_attention", "EncDecAttention", attention))
            block = f"decoder.block.{layer - architecture.encoder_layers}"
        for number, (ours, module, projections) in enumerate(sublayers):
            ours, theirs = f"layers.{layer}.{ours}", f"{block}.layer.{number}"
            weights[f"{ours}.norm.weight"] = [Source(f"{theirs}.layer_norm.weight")]
            for projection, names in projections.items():
                weights[f"{ours}.{projection}.weight"] = [
                    Source(f"{theirs}.{module}.{name}.weight") for name in names
                ]
    return weights
