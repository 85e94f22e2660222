"""BERT and RoBERTa, and the sentence encoders that are made from them."""

from megatron_ptune.backbones.families.settings import Settings
from megatron_ptune.specs.architecture import Architecture, LearnedPositions, Source, WeightMap

_LAYER_NAMES = {
    "attention.query": ["attention.self.query"],
    "attention.key_value": ["attention.self.key", "attention.self.value"],
    "attention.output": ["attention.output.dense"],
    "attention.norm": ["attention.output.LayerNorm"],
    "ffn.up": ["intermediate.dense"],
    "ffn.down": ["output.dense"],
    "ffn.norm": ["output.LayerNorm"],
}
_OLD_NAMES = {"weight": "gamma", "bias": "beta"}


def describe(settings: Settings) -> Architecture:
    settings.require(
        position_embedding_type="absolute", is_decoder=False, add_cross_attention=False
    )
    family = settings.get("model_type")
    hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    first_position = 0 if family == "bert" else settings.get("pad_token_id", 1) + 1
    return Architecture(
        family=family,
        vocab_size=settings.size("vocab_size"),
        hidden_size=hidden_size,
        ffn_size=settings.size("intermediate_size"),
        heads=heads,
        key_heads=heads,
        head_size=hidden_size // heads,
        decoder_layers=settings.size("num_hidden_layers"),
        generates=False,
        max_positions=settings.size("max_position_embeddings", 512) - first_position,
        positions=LearnedPositions(first_position, settings.size("type_vocab_size", 2)),
        norm="layer",
        norm_epsilon=settings.get("layer_norm_eps", 1e-12),
        norms_after=True,
        activation=settings.activation("hidden_act", settings.get("hidden_act", "gelu")),
        input_bias=True,
        output_bias=True,
        ffn_bias=True,
        attention_scale=(hidden_size // heads) ** -0.5,
        tied_head=True,
    )


def weight_map(architecture: Architecture) -> WeightMap:
    modules = {
        "embedding": ["embeddings.word_embeddings"],
        "decoder_positions.table": ["embeddings.position_embeddings"],
        "decoder_positions.token_types": ["embeddings.token_type_embeddings"],
        "decoder_positions.norm": ["embeddings.LayerNorm"],
    } | {
        f"layers.{layer}.{ours}": [f"encoder.layer.{layer}.{name}" for name in names]
        for layer in range(architecture.num_layers)
        for ours, names in _LAYER_NAMES.items()
    }

    def source(name: str, kind: str) -> Source:
        prefixes, kinds = ("", "bert.", "roberta."), (kind, _OLD_NAMES[kind])
        return Source(*(f"{prefix}{name}.{own}" for own in kinds for prefix in prefixes))

    return {
        f"{ours}.{kind}": [source(name, kind) for name in names]
        for ours, names in modules.items()
        for kind in _OLD_NAMES
    }
