import sys
from collections import Counter

from tests.support.processes import PTUNE, ROOT, run


def test_help_imports_nothing_slow():
    result = run([sys.executable, "-X", "importtime", *PTUNE[1:], "--help"])
    assert result.stdout.startswith("usage: ptune")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "megatron_ptune.cli" in imported
    assert not imported & {"torch", "numpy", "pydantic"}


def test_no_two_modules_share_a_name():
    names = Counter(path.stem for path in (ROOT / "megatron_ptune").rglob("*.py"))
    assert [name for name, count in names.items() if count > 1] == ["__init__"]
