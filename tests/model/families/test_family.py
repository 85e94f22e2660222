"""The registry of families."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from megatron_ptune import UserError
from megatron_ptune.model.families import describe, weight_map
from megatron_ptune.pretrained.opening import open_pretrained
from tests.support.models import edit_config
from tests.support.nemo import Unpacked

NEW_FAMILY = '''
"""GPT-2, with its tensors under another prefix."""

from dataclasses import replace

from megatron_ptune.model.families import gpt2
from megatron_ptune.model.families.family import Family, TensorSource, register


def describe(pretrained):
    return replace(gpt2.describe(pretrained), family="newcomer")


def weight_map(architecture):
    return {
        name: [
            TensorSource(f"new.{x.keys[0]}", transposed=x.transposed, other_rows=x.other_rows)
            for x in sources
        ]
        for name, sources in gpt2.weight_map(architecture).items()
    }


register(Family(describe, weight_map), "newcomer")
'''
DESCRIBE_AND_LOAD = """
import sys

import megatron_ptune
from megatron_ptune.model import families
from megatron_ptune.pretrained.opening import open_pretrained

extra_modules, backbone = sys.argv[1:]
families.__path__.append(extra_modules)
architecture = families.describe(open_pretrained(backbone))
print(architecture.family, families.weight_map(architecture)["embedding.weight"][0].keys[0])
assert "torch" not in sys.modules
megatron_ptune.load(backbone=backbone)
"""


@pytest.fixture
def gpt2(tiny, tmp_path):
    return shutil.copytree(tiny("gpt2"), tmp_path / "backbone")


def test_a_family_is_one_new_file_and_needs_no_torch(gpt2, tmp_path):
    edit_config(gpt2, model_type="newcomer")
    weights = load_file(gpt2 / "model.safetensors")
    renamed = {key.replace("transformer.", "new."): tensor for key, tensor in weights.items()}
    save_file(renamed, gpt2 / "model.safetensors")
    (tmp_path / "newcomer.py").write_text(NEW_FAMILY)
    command = [sys.executable, "-c", DESCRIBE_AND_LOAD, tmp_path, gpt2]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == ["newcomer", "new.wte.weight"]


@pytest.mark.parametrize("model_type", ["megatron", None])
def test_a_config_json_is_not_given_to_a_family_that_reads_another_file(gpt2, model_type):
    edit_config(gpt2, model_type=model_type)
    with pytest.raises(UserError, match=f"model_type: {model_type!r}") as refusal:
        describe(open_pretrained(str(gpt2)))
    assert "megatron," not in str(refusal.value)


def test_an_unknown_family_has_no_weight_map(gpt2):
    with pytest.raises(KeyError, match="falcon"):
        weight_map(replace(describe(open_pretrained(str(gpt2))), family="falcon"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_size": 64}, "hidden_size"),
        ({"kv_channels": 4}, "attention head_size"),
        ({"apply_query_key_layer_scaling": False}, "attention relative_bias_factor"),
        ({"ffn_hidden_size": 8}, "MLP size"),
    ],
)
def test_nemos_stacks_may_differ_only_in_depth(tmp_path, change, named):
    archive = Unpacked("t5_relative", tmp_path / "model")
    archive.config["encoder"]["num_layers"] = 3
    architecture = describe(open_pretrained(str(archive.save())))
    assert (architecture.encoder_layers, architecture.decoder_layers) == (3, 2)
    archive.config["encoder"] |= change
    with pytest.raises(UserError, match=f"differ in {named},"):
        describe(open_pretrained(str(archive.save())))
