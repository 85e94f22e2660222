"""`ptune check` on a folder that has nothing but a backbone's config.json."""

import re
import shutil

import pytest

from megatron_ptune import UserError, train
from megatron_ptune.training.check.preview import preview
from tests.support.runs import KIND_TASK, READING_TASKS, make_config


@pytest.fixture
def bare(tiny, tmp_path):
    def bare(name):
        (folder := tmp_path / "bare").mkdir()
        shutil.copy(tiny(name) / "config.json", folder)
        return folder

    return bare


@pytest.mark.parametrize(
    ("name", "task"), [("llama3", KIND_TASK), ("t5", KIND_TASK), ("bert", READING_TASKS[0])]
)
def test_it_plans_the_same_run(name, task, bare, tiny, tmp_path, caplog):
    def plan(backbone):
        text = preview(make_config(tmp_path, backbone, tasks=[task]), [], 1)
        return re.findall(r"Task .*|Run: .*|Layout: .*|layers \S+", text)

    expected = plan(tiny(name))
    assert len(expected) == 4
    assert "estimates" not in caplog.text
    assert plan(bare(name)) == expected
    assert "the counts of tokens are estimates" in caplog.text


def test_nothing_stands_in_for_training_or_for_a_named_tokenizer(bare, tiny, tmp_path):
    folder = bare("gpt2")
    with pytest.raises(UserError, match="has no tokenizer"):
        train(make_config(tmp_path, folder))
    with pytest.raises(UserError, match="has no tokenizer"):
        preview(make_config(tmp_path, tiny("gpt2"), {"model.tokenizer.type": str(folder)}), [], 1)
