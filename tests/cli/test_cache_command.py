import errno
import os
import time
from unittest.mock import patch

import numpy as np
import pytest

from megatron_ptune import load, train
from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.data.speech import attachment_finder, open_encoder
from megatron_ptune.data.spool import spooled
from megatron_ptune.inference.teacher.trace_files import find_traces, store_traces
from megatron_ptune.inference.teacher.traces import Trace
from megatron_ptune.pretrained.nemo.nemo_file import NemoArchive
from megatron_ptune.pretrained.opening import open_pretrained
from megatron_ptune.pretrained.tokenizers import conversion
from megatron_ptune.utils.cache import entry_path, file_lock, new_entry, read_entry, write_entry
from tests.support.nemo import FIXTURES
from tests.support.processes import exit_status
from tests.support.runs import contents, make_config, make_plan, results
from tests.support.speech import tone

PATTERNS = {"tokens": "*.tokens", "speech": "speech/*/*.npy", "nemo": "nemo-*"}
PATTERNS |= {"tokenizers": "*.tokenizer", "teacher": "teacher/*/*.safetensors"}
PATTERNS |= {"reference": "reference/*/*.logprobs", "rows": "rows-*"}
MEMBERS = {"nemo": "/model_weights.ckpt", "rows": "/*"}
KEY = "0123456789abcdef" * 2


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def use(folder, tiny, speech, tmp_path, monkeypatch):
    """`use(kind)` does what makes, or else reads, the one entry of that kind."""
    config = make_config(tmp_path, tiny("qwen2"), {"model.data.validation_ds": []})
    converted = (tiny("qwen2") / "tokenizer.json").read_bytes()  # transformers takes seconds
    monkeypatch.setattr(conversion, "_run_transformers", lambda *_: converted)
    (tmp_path / "clip.wav").write_bytes(tone(300))
    recording = attachment_finder(tmp_path)("clip.wav")
    encoder = open_encoder(str(speech / "whisper"), folder)
    traces = entry_path(folder, "teacher", KEY)
    trace = Trace(np.zeros(1, np.int32), np.zeros((1, 4), np.uint8), "a", False, 1)
    logprobs = entry_path(folder, "reference", KEY)
    users = {
        "tokens": lambda: make_plan(config),
        "speech": lambda: encoder.embed(recording, "cpu"),
        "nemo": lambda: NemoArchive(str(FIXTURES / "gpt_tp1.nemo")).shards(),
        "tokenizers": lambda: open_pretrained(str(tiny("gpt2"))).tokenizer(TokenizerConfig()),
        "teacher": lambda: find_traces(traces) or store_traces(traces, [trace]),
        "reference": lambda: read_entry(logprobs) or write_entry(logprobs, bytes(8)),
        "rows": lambda: spooled("train_ds", [{"text": "a"}], folder),
    }
    return lambda kind: users[kind]()


@pytest.fixture
def entries(use, folder):
    paths = {}
    for kind, pattern in PATTERNS.items():
        use(kind)
        (paths[kind],) = folder.glob(pattern)
    return paths


def age(paths, days):
    then = time.time() - days * 86_400
    for path in paths:
        os.utime(path, (then, then))


def kept(entries):
    return [kind for kind, path in entries.items() if path.exists()]


def test_it_shows_the_folder_and_each_kinds_size(entries, folder, capsys):
    (folder / f"{KEY}.tokens").write_bytes(bytes(1_200_000))
    (entries["nemo"] / "more").mkdir()
    (entries["nemo"] / "more" / "weights").write_bytes(bytes(2_000_000))
    unpacked = sum(map(len, contents(entries["nemo"]).values()))
    assert exit_status("cache") == 0
    assert capsys.readouterr().out.splitlines() == [
        str(folder),
        "  tokens: 2 entries, 1.2 MB",
        "  speech: 1 entry, 0.0 MB",
        f"  nemo: 1 entry, {unpacked / 1e6:.1f} MB",
        "  tokenizers: 1 entry, 0.0 MB",
        "  teacher: 1 entry, 0.0 MB",
        "  reference: 1 entry, 0.0 MB",
        "  rows: 1 entry, 0.0 MB",
    ]
    assert kept(entries) == list(PATTERNS)


def test_pruning_deletes_what_has_not_been_used_for_so_long(entries, folder, capsys):
    for kind, days in zip(PATTERNS, (31, 29, 1, 10, 15, 17, 5), strict=True):
        age([entries[kind]], days)
    for options, left in [
        ([], ["speech", "nemo", "tokenizers", "teacher", "reference", "rows"]),
        (["--older-than", "20"], ["nemo", "tokenizers", "teacher", "reference", "rows"]),
        (["--older-than", "16"], ["nemo", "tokenizers", "teacher", "rows"]),
        (["--older-than", "12"], ["nemo", "tokenizers", "rows"]),
        (["--older-than", "7"], ["nemo", "rows"]),
        (["--older-than", "1.5"], ["nemo"]),
        (["--older-than", "0"], []),
    ]:
        assert exit_status("cache", "prune", *options) == 0
        assert kept(entries) == left
        assert "deleted 1 entry" in capsys.readouterr().err
    assert not [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("kind", PATTERNS)
def test_an_old_entry_that_was_used_again_is_kept(entries, use, kind):
    age(entries.values(), 100)
    use(kind)
    assert exit_status("cache", "prune") == 0
    assert kept(entries) == [kind]


def test_other_files_are_neither_counted_nor_deleted(folder, capsys):
    names = ["notes.txt", "mine.tokens", f"{KEY}.tokens.bak", "mine.lock", "nemo-models/gpt.nemo"]
    names += ["speech/clip.npy", "speech/ab/clip.npy", f"copy/{KEY}.tokens"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    age(folder.rglob("*"), 100)
    assert exit_status("cache") == 0
    assert capsys.readouterr().out.count(": 0 entries") == len(PATTERNS)
    (folder / f".{KEY}.tokens.1a2b3c4d.partial").write_text("what a killed start left")
    assert exit_status("cache", "prune", "--older-than", "0") == 0
    assert contents(folder) == {name: name.encode() for name in names}


def test_an_entry_whose_lock_is_held_is_kept(entries, folder, capsys):
    partial = folder / f".{entries['tokens'].name}.1a2b3c4d.partial"
    partial.write_text("being written")
    with file_lock(entries["tokens"].with_suffix(".lock")), file_lock(entries["nemo"] / ".lock"):
        assert exit_status("cache", "prune", "--older-than", "0") == 0
    assert (kept(entries), partial.exists()) == (["tokens", "nemo"], True)
    assert "Kept 3 that a running job may be writing" in capsys.readouterr().err
    assert exit_status("cache", "prune", "--older-than", "0") == 0
    assert (kept(entries), partial.exists()) == ([], False)


def test_dir_names_another_folder(folder, tiny, tmp_path, capsys):
    other = tmp_path / "other"
    for changes in ({}, {"model.data.index_mapping_dir": str(other)}):
        make_plan(make_config(tmp_path, tiny("gpt2"), changes))
    assert exit_status("cache", "--dir", other) == 0
    assert capsys.readouterr().out.startswith(f"{other}\n  tokens: 2 entries")
    assert exit_status("cache", "prune", "--dir", other, "--older-than", "0") == 0
    assert [len(list(path.glob("*.tokens"))) for path in (folder, other)] == [2, 0]


def test_a_missing_folder_is_empty_and_is_not_made(folder, capsys):
    assert exit_status("cache") == exit_status("cache", "prune") == 0
    output = capsys.readouterr()
    assert output.out.count(": 0 entries") == len(PATTERNS)
    assert "deleted 0 entries" in output.err
    assert not folder.exists()


def test_runs_give_the_same_after_pruning(folder, tiny, tmp_path):
    before, after = (make_config(tmp_path / name, tiny("gpt2")) for name in ("before", "after"))
    nemo = FIXTURES / "gpt_tp1.nemo"
    train(before)
    answers = load(backbone=nemo).generate("a plum", tokens_to_generate=3)
    running = make_plan(before)
    tokens = [row.decoder_ids.tolist() for row in running.data.batch(0)]
    assert exit_status("cache", "prune", "--older-than", "0") == 0
    assert not list(folder.iterdir())
    assert [row.decoder_ids.tolist() for row in running.data.batch(0)] == tokens
    train(after)
    assert results(after) == results(before)
    assert load(backbone=nemo).generate("a plum", tokens_to_generate=3) == answers


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--older-than 0", "--older-than is for `ptune cache prune`"),
        ("prune --older-than -1", "Give a number of days"),
        ("prune --older-than nan", "Give a number of days"),
        ("prune everything", "unrecognized arguments"),
        ("clear", "invalid choice"),
    ],
)
def test_a_mistake_deletes_nothing(folder, capsys, arguments, message):
    folder.mkdir()
    entry = folder / f"{KEY}.tokens"
    entry.touch()
    age([entry], 100)
    assert exit_status("cache", *arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert entry.exists()


def test_a_dir_that_does_not_exist_is_refused(tmp_path, capsys):
    assert exit_status("cache", "prune", "--dir", tmp_path / "typo") == 2
    assert "--dir: there is no folder" in capsys.readouterr().err


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_pruning_works_on_a_file_system_without_locks(entries, code):
    with patch("fcntl.flock", side_effect=OSError(code, os.strerror(code))):
        assert exit_status("cache", "prune", "--older-than", "0") == 0
    assert kept(entries) == []


def test_pruning_a_link_leaves_what_it_points_to(entries, tmp_path):
    target = entries["nemo"].rename(tmp_path / "elsewhere")
    entries["nemo"].symlink_to(target)
    before = contents(target)
    assert exit_status("cache", "prune", "--older-than", "0") == 0
    assert (kept(entries), contents(target)) == ([], before)


def open_paths(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("kind", PATTERNS)
def test_an_entry_is_private_and_is_rebuilt_after_any_damage(use, folder, kind):
    use(kind)
    assert not open_paths(folder)
    (entry,) = folder.glob(PATTERNS[kind] + MEMBERS.get(kind, ""))
    whole = entry.read_bytes()
    places = (0, len(whole) // 3, 2 * len(whole) // 3, len(whole) - 1)
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in places]
    for damaged in (*flipped, whole[: len(whole) // 2], b""):
        entry.write_bytes(damaged)
        use(kind)
        assert entry.read_bytes() == whole


@pytest.mark.parametrize("has_other_files", [False, True])
def test_an_open_cache_is_closed_but_for_the_users_own_files(use, folder, has_other_files):
    for kind in ("teacher", "rows", "tokens"):
        use(kind)
    if has_other_files:
        (folder / "teacher.txt").write_text("mine")
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    before = contents(folder)
    use("tokens")
    names = {x.name for x in open_paths(folder) if x.suffix != ".lock"} - {"teacher"}
    assert names == ({"cache", "teacher.txt"} if has_other_files else set())
    assert contents(folder) == before


def test_a_users_own_folder_keeps_its_mode(tiny, tmp_path):
    own = tmp_path / "own"
    own.mkdir()
    own.chmod(0o755)
    make_plan(make_config(tmp_path, tiny("qwen2"), {"model.data.index_mapping_dir": str(own)}))
    assert open_paths(own) == [own]


def test_a_users_folder_that_is_named_as_the_caches_keeps_its_modes(use, folder):
    own = [folder / "speech/19/clip.flac", folder / "outputs/01/scores.txt"]
    entry = entry_path(folder, "speech", "19" + KEY[2:])
    for file in (*own, entry):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    before = set(open_paths(folder))
    use("tokens")
    assert set(open_paths(folder)) == before - {entry}


@pytest.mark.parametrize("kind", ["tokens", "teacher"])
def test_the_folders_above_a_new_cache_get_the_usual_mode(tmp_path, kind):
    cache = tmp_path / "runs/demo/cache"
    with new_entry(entry_path(cache, kind, KEY)):
        pass
    (tmp_path / "usual").mkdir()
    assert not open_paths(cache)
    assert cache.parent.stat().st_mode == (tmp_path / "usual").stat().st_mode
