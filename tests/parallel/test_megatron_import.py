import os
import subprocess
import sys

SCRIPT = """
import sys
from megatron_ptune import load

print(len(load(backbone=sys.argv[1]).generate("a plum")))
load(None, ["model.transformer_engine=true"], backbone=sys.argv[1])
"""


def test_a_half_installed_transformer_engine_fails_only_where_it_is_asked_for(tiny, tmp_path):
    (tmp_path / "transformer_engine").mkdir()
    (tmp_path / "transformer_engine/__init__.py").write_text("raise RuntimeError('no core')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, tiny("gpt2")],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.stdout == "1\n"
    assert "needs Transformer Engine (no core)." in result.stderr
