"""Megatron's forms that no fixture has, made from transformers' models and compared with them."""

import json
import shutil
import tarfile

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from megatron_ptune import load, train
from tests.support.megatron import (
    BERT,
    T5,
    edited_yaml,
    outputs,
    stage_of,
    unpacked,
    write_zarr,
)
from tests.support.models import load_reference
from tests.support.runs import READING_TASKS, make_config, read_metrics

IDS, TYPES = torch.tensor([2, 17, 40, 3, 90, 33, 3]), torch.tensor([0, 0, 0, 0, 1, 1, 1])
HEADS = 4
# From [heads, query/key/value, features].
ORDERS = {0: (1, 0, 2), 1.0: (0, 2, 1), 3.0: (0, 1, 2)}
SIZES = {"hidden_size": 24, "ffn_hidden_size": 40, "num_layers": 3, "num_attention_heads": HEADS}


def fused(*projections):
    """[heads, projections, features, ...]"""
    return torch.stack([x.unflatten(0, (HEADS, -1)) for x in projections], dim=1)


def bert_error(path, folder):
    theirs = transformers.AutoModel.from_pretrained(folder).eval()
    wanted = theirs(IDS[None], token_type_ids=TYPES[None]).last_hidden_state[0]
    return (outputs(stage_of(path), IDS, token_types=TYPES) - wanted).abs().max()


def legacy_shard(weights, rank, version):
    """One of two TP ranks."""
    words = torch.nn.functional.pad(weights["embeddings.word_embeddings.weight"], (0, 0, 0, 145))
    state = {
        "embedding.word_embeddings.weight": words.chunk(2)[rank],
        "embedding.position_embeddings.weight": weights["embeddings.position_embeddings.weight"],
        "embedding.tokentype_embeddings.weight": weights["embeddings.token_type_embeddings.weight"],
    }
    for kind in ("weight", "bias"):
        state[f"encoder.final_layernorm.{kind}"] = weights[f"encoder.ln.{kind}"]
        for number in range(SIZES["num_layers"]):

            def theirs(name, number=number, kind=kind):
                return weights[f"encoder.layer.{number}.{name}.{kind}"]

            def by_input(x):
                return x.chunk(2, dim=1)[rank] if x.ndim == 2 else x

            qkv = fused(*(theirs(f"attention.self.{x}") for x in ("query", "key", "value")))
            qkv = qkv.chunk(2)[rank].permute(*ORDERS[version], *range(3, qkv.ndim))
            layer = {
                "input_layernorm": theirs("attention.ln"),
                "self_attention.query_key_value": qkv.flatten(0, 2),
                "self_attention.dense": by_input(theirs("attention.output.dense")),
                "post_attention_layernorm": theirs("ln"),
                "mlp.dense_h_to_4h": theirs("intermediate.dense").chunk(2)[rank],
                "mlp.dense_4h_to_h": by_input(theirs("output.dense")),
            }
            state |= {f"encoder.layers.{number}.{x}.{kind}": y.clone() for x, y in layer.items()}
    return state | {"pooler.dense.bias": torch.ones(24)}


def legacy_bert(source, folder, version, *, is_fine_tuned):
    """As NeMo pretrained it, or as its first releases saved a classifier on it."""
    weights = load_file(source / "model.safetensors")
    weights = {key.removeprefix("bert."): x for key, x in weights.items()}
    sizes = SIZES | {"max_position_embeddings": 96, "layernorm_epsilon": 1e-12}
    sizes["override_vocab_size"] = 512
    folder.mkdir()
    shutil.copy(source / "vocab.txt", folder / "0a1b_vocab.txt")
    vocabulary = {"vocab_file": "nemo:0a1b_vocab.txt"}
    if is_fine_tuned:
        (folder / "megatron-bert-uncased_encoder_config.json").write_text(json.dumps(sizes))
        tokenizer = vocabulary | {"tokenizer_name": "megatron-bert-uncased"}
        config = {"language_model": {"config": None}, "tokenizer": tokenizer}
    else:
        tokenizer = vocabulary | {"library": "megatron", "type": "BertWordPieceLowerCase"}
        config = sizes | {"tokenizer": tokenizer, "tensor_model_parallel_size": 2}
        config |= {"bert_binary_head": True, "bias_gelu_fusion": False}
    (folder / "model_config.yaml").write_text(yaml.safe_dump(config))
    (folder / "megatron_checkpoint_version.json").write_text(f'{{"checkpoint_version": {version}}}')
    for rank in range(2):
        state = {}
        for key, tensor in legacy_shard(weights, rank, version).items():
            if is_fine_tuned:
                key = key.replace("encoder.", "transformer.").replace("self_attention", "attention")
            state[f"{'bert_model' if is_fine_tuned else 'model'}.language_model.{key}"] = tensor
        (folder / f"mp_rank_0{rank}").mkdir()
        torch.save(state, folder / f"mp_rank_0{rank}/model_weights.ckpt")
    with tarfile.open(folder.with_suffix(".nemo"), "w:gz") as tar:
        tar.add(folder, ".")
    return folder.with_suffix(".nemo")


@pytest.mark.parametrize("is_fine_tuned", [False, True])
@pytest.mark.parametrize("version", ORDERS)
def test_a_legacy_bert_equals_transformers(tiny, tmp_path, version, is_fine_tuned):
    source = tiny("megatron-bert")
    archive = legacy_bert(source, tmp_path / "bert", version, is_fine_tuned=is_fine_tuned)
    assert bert_error(archive, source) < 1e-4


def test_a_legacy_bert_learns_each_objective_as_its_twin_does(tiny, tmp_path):
    source = tiny("megatron-bert")
    archive = legacy_bert(source, tmp_path / "bert", 1.0, is_fine_tuned=False)
    legacy, twin = (
        make_config(tmp_path / name, path, tasks=READING_TASKS)
        for name, path in {"legacy": archive, "twin": source}.items()
    )
    for config in (legacy, twin):
        assert set(load(train(config)).tasks) == {"kind", "tags", "find"}
    assert read_metrics(legacy, "val_loss") == pytest.approx(read_metrics(twin, "val_loss"))


def as_nemo2(name, tmp_path, tensors, changes):
    folder = unpacked(name, tmp_path)
    shutil.rmtree(folder / "weights")
    write_zarr(folder / "weights", {f"module.{key}": x for key, x in tensors.items()})
    with edited_yaml(folder / "context/model.yaml") as settings:
        settings["config"] |= SIZES | changes
    return folder


def test_a_post_norm_bert_equals_transformers(tiny, tmp_path):
    weights = load_file(tiny("bert") / "model.safetensors")
    tables = {"word": "word", "position": "position", "tokentype": "token_type"}
    tensors = {
        f"embedding.{ours}_embeddings.weight": weights[f"bert.embeddings.{name}_embeddings.weight"]
        for ours, name in tables.items()
    }
    names = {
        "self_attention.linear_proj": "attention.output.dense",
        "post_att_layernorm": "attention.output.LayerNorm",
        "mlp.linear_fc1": "intermediate.dense",
        "mlp.linear_fc2": "output.dense",
        "post_mlp_layernorm": "output.LayerNorm",
    }
    for kind in ("weight", "bias"):
        tensors[f"encoder.initial_layernorm.{kind}"] = weights[f"bert.embeddings.LayerNorm.{kind}"]
        for number in range(3):
            theirs, ours = f"bert.encoder.layer.{number}", f"encoder.layers.{number}"
            qkv = (
                weights[f"{theirs}.attention.self.{x}.{kind}"] for x in ("query", "key", "value")
            )
            tensors[f"{ours}.self_attention.linear_qkv.{kind}"] = fused(*qkv).flatten(0, 2)
            tensors |= {
                f"{ours}.{x}.{kind}": weights[f"{theirs}.{y}.{kind}"] for x, y in names.items()
            }
    changes = {"bert_type": "huggingface", "layernorm_epsilon": 1e-12}
    assert bert_error(as_nemo2(BERT, tmp_path, tensors, changes), tiny("bert")) < 1e-4


def test_a_t5_with_relative_positions_equals_transformers(tiny, tmp_path):
    weights = load_file(tiny("flan-t5") / "model.safetensors")
    tensors = {
        "embedding.word_embeddings.weight": weights["shared.weight"],
        "lm_head.output_layer.weight": weights["lm_head.weight"],
    }
    for stack, count in {"encoder": 3, "decoder": 2}.items():
        bias = weights[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        tensors[f"{stack}_relative_pos_emb.relative_attention_bias.weight"] = bias
        tensors[f"{stack}.final_layernorm.weight"] = weights[f"{stack}.final_layer_norm.weight"]
        for number in range(count):

            def theirs(name, block=f"{stack}.block.{number}.layer"):
                return weights[f"{block}.{name}.weight"]

            mlp = 1 + (stack == "decoder")
            qkv = fused(*(theirs(f"0.SelfAttention.{x}") for x in "qkv"))
            gated = [theirs(f"{mlp}.DenseReluDense.wi_{x}") for x in (0, 1)]
            layer = {
                "input_layernorm": theirs("0.layer_norm"),
                "self_attention.linear_qkv": qkv.flatten(0, 2),
                "self_attention.linear_proj": theirs("0.SelfAttention.o"),
                "pre_mlp_layernorm": theirs(f"{mlp}.layer_norm"),
                "mlp.linear_fc1": torch.cat(gated),
                "mlp.linear_fc2": theirs(f"{mlp}.DenseReluDense.wo"),
            }
            if stack == "decoder":
                keys_values = fused(*(theirs(f"1.EncDecAttention.{x}") for x in "kv"))
                layer |= {
                    "pre_cross_attn_layernorm": theirs("1.layer_norm"),
                    "cross_attention.linear_q": theirs("1.EncDecAttention.q"),
                    "cross_attention.linear_kv": keys_values.flatten(0, 2),
                    "cross_attention.linear_proj": theirs("1.EncDecAttention.o"),
                }
            tensors |= {f"{stack}.layers.{number}.{x}.weight": y for x, y in layer.items()}
    changes = {"position_embedding_type": "relative", "normalization": "RMSNorm", "kv_channels": 8}
    changes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
    changes |= {"gated_linear_unit": True, "add_bias_linear": False, "softmax_scale": 1}
    changes |= {"share_embeddings_and_output_weights": False}
    stage = stage_of(as_nemo2(T5, tmp_path, tensors, changes))
    wanted = load_reference(tiny("flan-t5"))(IDS[None], decoder_input_ids=IDS[None, 2:]).logits[0]
    assert (outputs(stage, IDS, IDS[2:]) - wanted).abs().max() < 1e-4
