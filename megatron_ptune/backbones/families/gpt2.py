"""GPT-2 and its distillations."""

from megatron_ptune.backbones.families.settings import Settings
from megatron_ptune.specs.architecture import Architecture, LearnedPositions, Source, WeightMap


def describe(settings: Settings) -> Architecture:
    settings.require(add_cross_attention=False, scale_attn_by_inverse_layer_idx=False)
    hidden_size, heads = settings.size("n_embd"), settings.size("n_head")
    head_size = hidden_size // heads
    activation = settings.get("activation_function", "gelu_new")
    return Architecture(
        family="gpt2",
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        ffn_size=settings.size("n_inner", 4 * hidden_size),
        heads=heads,
        key_heads=heads,
        head_size=head_size,
        decoder_layers=settings.size("n_layer"),
        max_positions=settings.size("n_positions", 1024),
        positions=LearnedPositions(),
        norm="layer",
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-5),
        activation=settings.activation("activation_function", activation),
        input_bias=True,
        output_bias=True,
        ffn_bias=True,
        attention_scale=head_size**-0.5 if settings.get("scale_attn_weights", True) else 1.0,
        tied_head=settings.get("tie_word_embeddings", True),
    )


def weight_map(architecture: Architecture) -> WeightMap:
    def source(name: str, part: tuple[int, int] = (0, 1)) -> Source:
        # GPT-2 keeps its projections as [inputs, outputs].
        transposed = ".c_" in name and name.endswith("weight")
        return Source(name, f"transformer.{name}", transposed=transposed, part=part)

    embedding = source("wte.weight")
    weights = {
        "embedding.weight": [embedding],
        "decoder_positions.table.weight": [source("wpe.weight")],
        "head.weight": [embedding if architecture.tied_head else Source("lm_head.weight")],
    }
    for kind in ("weight", "bias"):
        weights[f"final_norm.{kind}"] = [source(f"ln_f.{kind}")]
        for layer in range(architecture.num_layers):
            ours, theirs = f"layers.{layer}", f"h.{layer}"
            query, key, value = (source(f"{theirs}.attn.c_attn.{kind}", (i, 3)) for i in range(3))
            weights |= {
                f"{ours}.attention.norm.{kind}": [source(f"{theirs}.ln_1.{kind}")],
                f"{ours}.attention.query.{kind}": [query],
                f"{ours}.attention.key_value.{kind}": [key, value],
                f"{ours}.attention.output.{kind}": [source(f"{theirs}.attn.c_proj.{kind}")],
                f"{ours}.ffn.norm.{kind}": [source(f"{theirs}.ln_2.{kind}")],
                f"{ours}.ffn.up.{kind}": [source(f"{theirs}.mlp.c_fc.{kind}")],
                f"{ours}.ffn.down.{kind}": [source(f"{theirs}.mlp.c_proj.{kind}")],
            }
    return weights
