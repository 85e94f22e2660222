"""Whenever a run is cut off, what it leaves on disk resumes to the unbroken result."""

import os
import shutil
from unittest.mock import patch

from megatron_ptune import train
from tests.support.runs import KEEP, contents, make_config, results, run_folder
from tests.support.worker import train_until


def test_every_state_of_the_folder_resumes(tiny, tmp_path, capsys):
    changes = {"trainer.max_steps": 3, "trainer.val_check_interval": 1, f"{KEEP}.save_top_k": 0}
    config = make_config(tmp_path, tiny("gpt2"), changes)
    states = []

    def recording(operation):
        def record_then_do(*arguments, **options):
            if (state := contents(run_folder(config))) not in states:
                states.append(state)
            return operation(*arguments, **options)

        return record_then_do

    # The interruption makes step 1 be saved twice, so that a replacement is among the states.
    train_until(config, 1)
    operations = {name: recording(getattr(os, name)) for name in ("fsync", "rename", "unlink")}
    with patch.multiple(os, **operations):
        train(config)
    expected = results(config)
    assert any(".old/" in name for state in states for name in state)
    assert any(".partial/" in name for state in states for name in state)

    for state in states:
        shutil.rmtree(run_folder(config))
        for name, content in state.items():
            (run_folder(config) / name).parent.mkdir(parents=True, exist_ok=True)
            cut_line = b'{"step": 4, "train_lo' if name == "metrics.jsonl" else b""
            (run_folder(config) / name).write_bytes(content + cut_line)
        capsys.readouterr()
        train(config)
        said = capsys.readouterr().err
        assert "resuming" in said
        assert "damaged" not in said
        assert results(config) == expected
