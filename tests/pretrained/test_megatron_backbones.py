import argparse
import os
import pickle
import shutil
import tarfile
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune import UserError, load, train
from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.data.tokenization.loading import load_tokenizer
from megatron_ptune.model.backbone import open_backbone
from megatron_ptune.pretrained.megatron.chunked import Chunk, ChunkedTensor
from tests.support.megatron import (
    BERT,
    GPT,
    LLAMA,
    NAMES,
    T5,
    TOKENIZER,
    ZARR,
    edited_yaml,
    expected,
    largest_error,
    outputs,
    stage_of,
    unpacked,
    write_zarr,
)
from tests.support.processes import ptune
from tests.support.runs import READING_TASKS, make_config, read_metrics, write_config

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FC1 = "module.decoder.layers.mlp.linear_fc1"
NEMO2_CONFIG = "context/model.yaml"


def error_of(path, name, overrides=()):
    return largest_error(stage_of(path, overrides), expected(name))


def tokenizer_of(path, **choice):
    return load_tokenizer(TokenizerConfig(**choice), open_backbone(str(path)).pretrained)


def stored_tensors(folder):
    """By PyTorch's own reader."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(x.size) for key, x in entries.items() if hasattr(x, "size")}
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def replace_weights(folder, tensors, row_chunks=None):
    shutil.rmtree(folder / "weights")
    write_zarr(folder / "weights", tensors, row_chunks)


def edit_arguments(folder, **changes):
    path = folder / "iter_0000250/common.pt"
    common = torch.load(path, weights_only=False)
    torch.save({"args": argparse.Namespace(**vars(common["args"]) | changes)}, path)


@pytest.mark.parametrize("name", NAMES)
def test_outputs_equal_megatron_cores(tmp_path, name):
    assert error_of(unpacked(name, tmp_path), name) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_tokens_equal_the_fixtures(tmp_path, name):
    theirs, tokenizer = expected(name), tokenizer_of(unpacked(name, tmp_path))
    special, roles = tokenizer.special, ("cls", "sep") if name == BERT else ("bos", "eos")
    assert [special.bos, special.eos] == [theirs[f"{role}_id"] for role in roles]
    assert (tokenizer.size, special.starts_with_bos) == (theirs["vocab_size"], name == BERT)
    text, ids = theirs["texts"][0], theirs["input_ids.0"].tolist()
    ours = tokenizer.encode(tokenizer.trust(text[0] if name == BERT else text))
    assert ours == [id_ for id_ in ids if id_ not in (special.bos, special.eos)]


@pytest.mark.parametrize("name", NAMES)
def test_it_trains_and_the_archive_answers(tmp_path, name):
    tasks = {"tasks": READING_TASKS} if name == BERT else {}
    changes = {"model.data.allow_unknown_answers": True}
    config = make_config(tmp_path / "run", unpacked(name, tmp_path), changes, **tasks)
    report = load(train(config)).evaluate(config["model"]["data"]["validation_ds"])
    assert np.isfinite(read_metrics(config, "val_loss")).all()
    assert "kind" in str(report)


@pytest.mark.parametrize(("name", "mode"), [(ZARR, "w"), (ZARR, "w:gz"), (LLAMA, "w")])
def test_only_a_compressed_archives_weights_are_unpacked(tmp_path, monkeypatch, name, mode):
    monkeypatch.setenv("PTUNE_CACHE", str(cache := tmp_path / "cache"))
    with tarfile.open(tmp_path / "model.nemo", mode) as tar:
        tar.add(unpacked(name, tmp_path), ".")
    assert error_of(tmp_path / "model.nemo", name) < 1e-4
    assert any(cache.rglob("common.pt")) == (mode == "w:gz")


def test_an_archive_keeps_to_the_iteration_that_it_was_tuned_on(tmp_path):
    folder = unpacked(GPT, tmp_path)
    archive = train(make_config(tmp_path, folder, {"model.data.allow_unknown_answers": True}))
    (folder / "latest_checkpointed_iteration.txt").write_text("500\n")
    with pytest.raises(UserError, match="has no iter_0000500"):
        load(backbone=folder)
    assert len(load(archive).generate([{"text": "the mill"}])) == 1


def test_a_tokenizer_that_is_not_here_can_be_named(tmp_path, capsys):
    folder = unpacked(GPT, tmp_path)
    (folder / "tokenizer.model").unlink()
    with pytest.raises(UserError, match=r"example/tokenizer\.model is not on this machine"):
        load(backbone=folder)
    ptune("generate", "--backbone", folder, "the mill", f"model.tokenizer.model={TOKENIZER}")
    assert capsys.readouterr().out.strip()


def test_a_named_vocabulary_keeps_the_recorded_options(tmp_path):
    folder, vocabulary = unpacked(GPT, tmp_path), tmp_path / "words.txt"
    vocabulary.write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nmill\nMill\nthe\n")
    edit_arguments(folder, tokenizer_type="BertWordPieceCase")
    assert tokenizer_of(folder, model=str(vocabulary)).encode("Mill") == [6]
    edit_arguments(
        folder, tokenizer_type="SentencePieceTokenizer", legacy_tokenizer=True, vocab_extra_ids=1
    )
    tokenizer = tokenizer_of(folder, model=str(TOKENIZER))
    assert (tokenizer.special.eos, tokenizer.special_ids["<extra_id_0>"]) == (102, 104)


def test_sorted_special_tokens_get_their_order_back_or_are_refused(tmp_path):
    folder = unpacked(T5, tmp_path)
    with edited_yaml(folder / NEMO2_CONFIG) as settings:
        settings["tokenizer"]["special_tokens"]["extra_id_10"] = "<extra_id_10>"
    assert tokenizer_of(folder).special_ids["<extra_id_2>"] == 102
    with edited_yaml(folder / NEMO2_CONFIG) as settings:
        settings["tokenizer"]["special_tokens"]["mask_token"] = "<mask>"
    with pytest.raises(UserError, match="has sorted its special_tokens"):
        tokenizer_of(folder)


def test_a_chat_template_comes_from_the_tokenizers_folder(tmp_path, chat_model):
    folder, template = unpacked(LLAMA, tmp_path), "{{ messages[0].content }}"
    shutil.copytree(chat_model(template), folder / "context/nemo_tokenizer")
    with edited_yaml(folder / NEMO2_CONFIG) as settings:
        settings["tokenizer"] = {"_target_": "AutoTokenizer"}
        settings["tokenizer"]["pretrained_model_name"] = {"attr": "nemo_tokenizer"}
    found = open_backbone(str(folder)).pretrained.tokenizer_folder()
    assert found.path == folder / "context/nemo_tokenizer"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_target_": "nemo.collections.llm.gpt.model.gemma.GemmaConfig2B"}, "GemmaConfig2B"),
        ({"_target_": "nemo.collections.llm.gpt.model.llama.Llama4Config"}, "Llama4Config"),
        ({"transformer_layer_spec": {"_target_": "a.gemma2_layer_spec"}}, "gemma2_layer_spec"),
        ({"num_moe_experts": 8}, "num_moe_experts: 8"),
        ({"no_rope_freq": 4}, "no_rope_freq"),
        ({"window_size": [4, 4]}, "window_size"),
        ({"softmax_type": "learnable"}, "softmax_type"),
        ({"position_embedding_type": "yarn"}, "yarn"),
        ({"activation_func": {"_target_": "torch.tanh"}}, "activation_func: 'tanh'"),
        ({"activation_func": None}, "does not record the activation"),
        ({"num_layers": 2}, "holds decoder.layers.2"),
        ({"num_query_groups": 8}, "linear_qkv.weight has the shape"),
        ({"share_embeddings_and_output_weights": True}, "holds output_layer.weight"),
    ],
)
def test_another_architecture_is_refused_by_name(tmp_path, change, message):
    folder = unpacked(LLAMA, tmp_path)
    with edited_yaml(folder / NEMO2_CONFIG) as settings:
        settings["config"] |= change
    with pytest.raises(UserError, match=message):
        load(backbone=folder)


ZARR_FC2 = "model_weights/model.decoder.layers.mlp.linear_fc2.weight"


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        (LLAMA, "weights/.metadata", None, "has no .metadata"),
        (LLAMA, "weights/.metadata", b"\x80\x04", ".metadata is damaged"),
        (LLAMA, "weights/metadata.json", None, "unfinished"),
        (LLAMA, "weights/metadata.json", b'{"sharded_backend": "fsdp_dtensor"}', "fsdp_dtensor"),
        (LLAMA, "weights/__1_0.distcp", None, "__1_0.distcp, which has a chunk of .* is missing"),
        (LLAMA, "weights/__1_0.distcp", b"PK", "is cut short"),
        (LLAMA, "weights/__1_0.distcp", bytes(200_000), "its chunk at .* is damaged"),
        (LLAMA, NEMO2_CONFIG, None, "has no context/model.yaml"),
        (LLAMA, f"../{LLAMA}-unfinished", b"", "unfinished"),
        (GPT, "iter_0000250/common.pt", None, "nothing records its architecture"),
        (GPT, "iter_0000250/mp_rank_00/model_optim_rng.pt", b"", "model_optim_rng.pt"),
        (ZARR, f"{ZARR_FC2}/1.0.1", None, "lacks its chunk 1.0.1"),
        (ZARR, f"{ZARR_FC2}/1.0.1", b"1234", "is damaged"),
        (ZARR, f"{ZARR_FC2}/.zarray", None, "has no .*zarray"),
    ],
    ids=lambda x: str(x)[-20:],
)
def test_damage_is_refused_by_name(tmp_path, name, file, content, message):
    folder = unpacked(name, tmp_path)
    if content is None:
        (folder / file).unlink()
    else:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(backbone=folder)


def test_an_unknown_tensor_is_refused_by_name(tmp_path):
    folder = unpacked(LLAMA, tmp_path)
    replace_weights(folder, stored_tensors(folder / "weights") | {"module.mtp.x": torch.ones(2)})
    with pytest.raises(UserError, match=r"holds mtp\.x"):
        load(backbone=folder)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_runs_code(tmp_path):
    folder, call = unpacked(GPT, tmp_path), MakesAFolder(tmp_path / "made")
    edit_arguments(folder, extra=call)
    index = dcp.FileSystemReader(folder / "iter_0000250").read_metadata()
    index.planner_data = call
    (folder / "iter_0000250/.metadata").write_bytes(pickle.dumps(index))
    assert error_of(folder, GPT) < 1e-4
    assert not (tmp_path / "made").exists()


def test_arguments_among_the_sharded_objects(tmp_path):
    folder = unpacked(GPT, tmp_path) / "iter_0000250"
    index = dcp.FileSystemReader(folder).read_metadata()
    torch.save([torch.load(folder / "common.pt", weights_only=False)], folder / "__9_0.distcp")
    (folder / "common.pt").unlink()
    key, size = "common_state/shard_0_1", (folder / "__9_0.distcp").stat().st_size
    index.state_dict_metadata[key] = dcp.BytesStorageMetadata()
    place = dcp.filesystem._StorageInfo("__9_0.distcp", 0, size)
    index.storage_data[dcp.metadata.MetadataIndex(key)] = place
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert error_of(folder, GPT) < 1e-4


def test_bridges_form_with_a_builder(tmp_path):
    folder = unpacked(LLAMA, tmp_path)
    iteration = (folder / "weights").rename(tmp_path / "iter_0000000")
    with edited_yaml((folder / NEMO2_CONFIG).rename(iteration / "run_config.yaml")) as settings:
        model = {"_target_": "megatron.bridge.models.gpt.gpt_builder.GPTModelConfig"}
        settings["model"] = model | {"_builder_": "x", "transformer": settings.pop("config")}
        settings["tokenizer"] = {"tokenizer_type": "Llama2Tokenizer"}
    (folder / "context").rename(iteration / "tokenizer")
    assert error_of(tmp_path, LLAMA) < 1e-4


def test_a_gated_bias_from_before_core_0_8(tmp_path):
    folder = unpacked(LLAMA, tmp_path)
    tensors, ids = stored_tensors(folder / "weights"), torch.arange(9)
    for key in [key for key in tensors if key.endswith(".weight") and ".layers." in key]:
        tensors[key.replace(".weight", ".bias")] = tensors[key][:, :, 0].clone()
    with edited_yaml(folder / NEMO2_CONFIG) as settings:
        settings["config"]["add_bias_linear"] = True
    replace_weights(folder, tensors, {f"{FC1}.weight": 4, f"{FC1}.bias": 4})
    wanted = outputs(stage_of(folder), ids)
    gate_0, gate_1, up_0, up_1 = tensors[f"{FC1}.bias"].chunk(4, dim=1)
    tensors[f"{FC1}.bias"] = torch.cat([gate_0, up_0, gate_1, up_1], dim=1)
    replace_weights(folder, tensors, {f"{FC1}.weight": 4, f"{FC1}.bias": 2})
    assert torch.equal(outputs(stage_of(folder), ids), wanted)


@pytest.fixture
def adapter(tmp_path):
    """On a base from whose fc1 its update has been taken, so that both give the fixture's."""
    base, adapter = unpacked(LLAMA, tmp_path / "bases"), unpacked(LLAMA, tmp_path / "adapters")
    tensors, generator = stored_tensors(base / "weights"), torch.Generator().manual_seed(0)
    down, up = (0.2 * torch.randn(3, *x, generator=generator) for x in [(4, 48), (80, 4)])
    tensors[f"{FC1}.weight"] -= 6 / 4 * up @ down
    replace_weights(base, tensors)
    lora = {f"{FC1}.adapter.linear_in.weight": down, f"{FC1}.adapter.linear_out.weight": up}
    replace_weights(adapter, lora)
    (adapter / "weights/adapter_metadata.json").write_text(f'{{"model_ckpt_path": "{base}"}}')
    with edited_yaml(adapter / NEMO2_CONFIG) as settings:
        settings["model_transform"] = {"_target_": "nemo.collections.llm.peft.lora.LoRA"}
        settings["model_transform"] |= {"dim": 4, "alpha": 6}
    return adapter


def test_an_adapters_lora_is_merged_into_its_base(adapter, tmp_path):
    assert error_of(adapter, LLAMA) < 1e-4
    assert error_of(tmp_path / "bases" / LLAMA, LLAMA) > 0.01


def test_an_imported_adapter_is_a_task_over_its_unmerged_base(adapter, tmp_path):
    options = {"tokens_to_generate": 4, "compute_logprob": True}
    (merged,) = load(adapter).generate(["the mill"], **options)
    moved = (tmp_path / "bases" / LLAMA).rename(tmp_path / "moved")
    ptune("import", adapter, "--backbone", moved, "--output", tmp_path / "task.ptune")
    shutil.rmtree(adapter)
    (ours,) = load(tmp_path / "task.ptune").generate(["the mill"], **options)
    assert ours.tokens == merged.tokens
    assert ours.logprobs == pytest.approx(merged.logprobs, abs=1e-4)
    assert load(backbone=moved).generate(["the mill"], **options)[0].tokens != ours.tokens


def test_a_base_that_has_moved_can_be_named(adapter, tmp_path, capsys):
    config = make_config(tmp_path, adapter, {"model.data.allow_unknown_answers": True})
    archive, rows = train(config), [{"text": "the mill"}]
    answers = load(archive).generate(rows)
    moved = (tmp_path / "bases" / LLAMA).rename(tmp_path / "moved")
    with pytest.raises(UserError, match="Say where it is"):
        load(archive)
    assert error_of(f"{adapter}::{moved}", LLAMA) < 1e-4
    stage = load(adapter, backbone=moved).predictor.model.stage
    assert largest_error(stage, expected(LLAMA)) < 1e-4
    assert load(archive, backbone=moved).generate(rows) == answers
    ptune("train", "--config", write_config(tmp_path, config), "--backbone", moved, "--restart")
    assert load(archive).generate(rows) == answers


def test_another_kind_of_adapter_is_refused(adapter):
    with edited_yaml(adapter / NEMO2_CONFIG) as settings:
        settings["model_transform"]["_target_"] = "nemo.collections.llm.peft.dora.DoRA"
    with pytest.raises(UserError, match="DoRA, and only LoRA"):
        load(backbone=adapter)


CUTS = st.sets(st.integers(1, 8), max_size=3).map(
    lambda cuts: list(pairwise([0, *sorted(cuts), 9]))
)


@given(CUTS, CUTS, st.lists(st.integers(0, 8)), st.integers(0, 9), st.integers(0, 9))
def test_a_slice_reads_only_its_own_chunks(by_row, by_column, rows, start, stop):
    whole, opened = np.arange(81, dtype=np.float32).reshape(9, 9), []

    def chunk(top, bottom, left, right):
        def mapped():
            opened.append(whole[top:bottom, left:right])
            return opened[-1]

        return Chunk((top, left), (bottom - top, right - left), mapped)

    chunks = [chunk(*x, *y) for x in by_row for y in by_column]
    tensor = ChunkedTensor("x", (9, 9), "float32", chunks)
    tensor.check_whole()
    values = tensor.read(np.array(rows, np.int64), slice(start, stop))
    assert np.array_equal(values, whole[rows, start:stop])
    assert all(np.isin(piece, values).any() for piece in opened)
    for wrong, fault in [(chunks[1:], "lacks a chunk"), (chunks + chunks[:1], "overlap")]:
        with pytest.raises(UserError, match=fault):
            ChunkedTensor("x", (9, 9), "float32", wrong).check_whole()


def test_nemos_auto_tokenizer_takes_its_own_vocabulary_and_order(tmp_path):
    folder = unpacked(BERT, tmp_path)
    (folder / "context/words").mkdir()
    (folder / "context/words/own.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nx\nmill\n")
    with edited_yaml(folder / NEMO2_CONFIG) as settings:
        settings["tokenizer"] |= {"vocab_file": "words/own.txt", "eos_token": "<e>"}
        settings["tokenizer"] |= {"pad_token": "<p>", "additional_special_tokens": ["<a>"]}
    tokenizer = tokenizer_of(folder)
    assert tokenizer.encode(tokenizer.trust("mill<p><e><a>")) == [6, 7, 8, 9]


def test_a_nemo_archives_listed_tokens_and_full_fine_tuning(tmp_path):
    folder = unpacked(ZARR, tmp_path)
    with edited_yaml(folder / "model_config.yaml") as settings:
        settings["peft"] = {"peft_scheme": "none"}
        settings["tokenizer"]["special_tokens"] = {"eos_token": "<end>"}
    assert tokenizer_of(folder).special.eos == 100


def test_newer_arguments_have_no_legacy_tokenizer(tmp_path, monkeypatch):
    folder = unpacked(GPT, tmp_path / "saved")
    edit_arguments(
        folder, tokenizer_type="SentencePieceTokenizer", tokenizer_model="tokenizer.model"
    )
    common = torch.load(path := folder / "iter_0000250/common.pt", weights_only=False)
    del common["args"].legacy_tokenizer
    torch.save(common, path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokenizer.model").write_text("another model's")
    assert tokenizer_of(folder).special.eos == expected(GPT)["eos_id"]


def test_an_untied_berts_head_is_unused(tmp_path):
    folder = unpacked(BERT, tmp_path)
    head = {"module.output_layer.weight": torch.ones(128, 32)}
    replace_weights(folder, stored_tensors(folder / "weights") | head)
    assert error_of(folder, BERT) < 1e-4


def test_stop_tokens_and_the_served_name(tmp_path):
    folder = unpacked(LLAMA, tmp_path)
    with edited_yaml(folder / NEMO2_CONFIG) as settings:
        settings["config"]["generation_config"] = {"config_dict": {"eos_token_id": [7, 9]}}
    assert open_backbone(str(folder)).end_tokens == {7, 9}
    assert open_backbone(str(unpacked(GPT, tmp_path))).folder.short_name == GPT


def test_a_copy_of_a_base_that_is_in_its_place_replaces_the_adapter(adapter, tmp_path, caplog):
    archive = train(make_config(tmp_path, adapter, {"model.data.allow_unknown_answers": True}))
    with pytest.raises(UserError, match="has other weights"):
        load(archive, backbone=shutil.copytree(tmp_path / "bases" / LLAMA, tmp_path / "copy"))
    assert "whose LoRA is then not used" in caplog.text
