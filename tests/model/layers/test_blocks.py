"""Layer specs that no family's tests reach, each beside a model that we did not write."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from megatron_ptune.config.specs.architecture import (
    Architecture,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    RotarySpec,
)
from megatron_ptune.config.specs.execution import Placement
from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.config.specs.prompt import EMBEDDINGS
from megatron_ptune.kernels.attention.plan import AttentionPlan, Segment
from megatron_ptune.kernels.linear.frozen import FrozenMatrix
from megatron_ptune.model.batching.microbatch import Microbatch, Queries, TokenRun
from megatron_ptune.model.families import describe
from megatron_ptune.model.loading.weight_loading import load_stage
from megatron_ptune.model.runtime import Runtime
from megatron_ptune.parallel.world import join_world
from megatron_ptune.pretrained.opening import open_pretrained
from tests.support.nemo import Unpacked
from tests.support.runs import relative_error

CPU = torch.device("cpu")
LENGTH = 14
TOLERANCE = 1e-4

NORM = NormSpec("rms", 1e-6)
ATTENTION = AttentionSpec(
    heads=4, key_heads=2, head_size=8, scale=8**-0.5, causal=True, query_key_norm=NORM
)
# Each layer's window, rotary base and MLP size.
UNLIKE_LAYERS = [(4, 100.0, 40), (None, 5000.0, 16), (None, None, 40), (4, 5000.0, 24)]


def logits_of(folder, vectors, architecture=None):
    """Of one row, whose input is `vectors`."""
    pretrained = open_pretrained(str(folder))
    architecture = architecture or describe(pretrained)
    layers = range(architecture.num_layers)
    placement = Placement(layout=Layout(), stages=(layers,), accelerator="cpu", timeout_seconds=60)
    runtime = Runtime(join_world(placement), torch.float32, FrozenMatrix)
    stage, _ = load_stage(pretrained, architecture, layers, runtime)
    tokens = np.arange(len(vectors))
    places = torch.tensor(tokens)
    queries = Queries(places, 0 * places, AttentionPlan([Segment(tokens, tokens, tokens)], CPU))
    batch = Microbatch(None, TokenRun(~places, queries), places, queries)
    return stage.vocabulary.matrix(stage(batch, None, {EMBEDDINGS: vectors}))


def random_vectors(hidden_size):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(LENGTH, hidden_size, generator=generator, requires_grad=True)


def assert_same_logits_and_gradient(ours, expected, vectors):
    assert relative_error(ours, expected) < TOLERANCE
    (our_gradient,) = torch.autograd.grad(ours.square().sum(), vectors)
    (expected_gradient,) = torch.autograd.grad(expected.square().sum(), vectors)
    assert relative_error(our_gradient, expected_gradient) < TOLERANCE


def rotate_by(theta):
    """A hook that gives one of transformers' layers a rotary base of its own, or no rotation."""
    frequencies = torch.zeros(4) if theta is None else theta ** -(torch.arange(4) / 4)
    angles = (torch.arange(LENGTH)[None, :, None] * frequencies).repeat(1, 1, 2)
    tables = {"position_embeddings": (angles.cos(), angles.sin())}
    return lambda _, arguments, options: (arguments, options | tables)


def qwen3_with_unlike_layers():
    kinds = ["sliding_attention" if window else "full_attention" for window, _, _ in UNLIKE_LAYERS]
    config = transformers.Qwen3Config(
        vocab_size=50,
        hidden_size=24,
        num_hidden_layers=len(kinds),
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        use_sliding_window=True,
        sliding_window=4,
        layer_types=kinds,
    )
    model = transformers.Qwen3ForCausalLM(config).eval()
    for layer, (_, theta, mlp_size) in zip(model.model.layers, UNLIKE_LAYERS, strict=True):
        layer.mlp = Qwen3MLP(transformers.Qwen3Config(hidden_size=24, intermediate_size=mlp_size))
        layer.self_attn.register_forward_pre_hook(rotate_by(theta), with_kwargs=True)
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.2)
    return model


def test_layers_differ_in_window_rotary_and_mlp_size(tmp_path):
    """The third has a query/key norm and no rotary positions."""
    model = qwen3_with_unlike_layers()
    model.save_pretrained(tmp_path)
    layers = []
    for window, theta, mlp_size in UNLIKE_LAYERS:
        rotary = None if theta is None else RotarySpec(theta)
        mixer = replace(ATTENTION, window=window, rotary=rotary)
        mlp = MlpSpec(size=mlp_size, activation="silu", gated=True)
        layers.append(LayerSpec(mixer=mixer, mlp=mlp, norm=NORM))
    architecture = Architecture(
        family="qwen3",
        kind="decoder",
        vocab_size=50,
        hidden_size=24,
        layers=tuple(layers),
        final_norm=NORM,
        max_positions=LENGTH,
        positions=None,
        tied_head=False,
    )
    vectors = random_vectors(24)
    expected = model(inputs_embeds=vectors[None]).logits[0]
    assert_same_logits_and_gradient(logits_of(tmp_path, vectors, architecture), expected, vectors)

    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    assert architecture.parameters == sum(map(torch.numel, [*matrices, model.lm_head.weight]))


@pytest.fixture
def nemo_gpt(tmp_path):
    return Unpacked("gpt_tp1", tmp_path / "model")


def torch_post_norm_layer(state, heads):
    """PyTorch's layer, with the weights of one of NeMo's."""
    mlp_size, hidden_size = state["mlp.dense_h_to_4h.weight"].shape
    layer = nn.TransformerEncoderLayer(
        hidden_size, heads, mlp_size, dropout=0.0, activation=nn.GELU("tanh"), norm_first=False
    )
    names = {
        "self_attn.out_proj": "self_attention.dense",
        "norm1": "input_layernorm",
        "linear1": "mlp.dense_h_to_4h",
        "linear2": "mlp.dense_4h_to_h",
        "norm2": "post_attention_layernorm",
    }
    weights = {}
    for kind in ("weight", "bias"):
        weights |= {f"{ours}.{kind}": state[f"{nemos}.{kind}"] for ours, nemos in names.items()}
        by_head = state[f"self_attention.query_key_value.{kind}"].unflatten(0, (heads, 3, -1))
        weights[f"self_attn.in_proj_{kind}"] = by_head.transpose(0, 1).flatten(0, 2)
    layer.load_state_dict(weights)
    return layer


def under(prefix, state):
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def test_nemos_post_ln_equals_pytorchs_post_norm_layers(nemo_gpt):
    nemo_gpt.config["transformer_block_type"] = "post_ln"
    state, vectors = under("model.language_model.", nemo_gpt.shards["."]), random_vectors(32)
    mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
    hidden = vectors + state["embedding.position_embeddings.weight"][:LENGTH]
    for number in range(nemo_gpt.config["num_layers"]):
        weights = under(f"encoder.layers.{number}.", state)
        layer = torch_post_norm_layer(weights, nemo_gpt.config["num_attention_heads"])
        hidden = layer(hidden, mask)
    expected = hidden @ state["embedding.word_embeddings.weight"].T
    assert_same_logits_and_gradient(logits_of(nemo_gpt.save(), vectors), expected, vectors)


def test_nemos_layernorm1p_stores_each_gain_less_one(nemo_gpt):
    vectors = random_vectors(32)
    expected = logits_of(nemo_gpt.pack(), vectors)
    nemo_gpt.config["normalization"] = "layernorm1p"
    for key, tensor in nemo_gpt.shards["."].items():
        if key.endswith("layernorm.weight"):
            tensor -= 1
    assert_same_logits_and_gradient(logits_of(nemo_gpt.save(), vectors), expected, vectors)
