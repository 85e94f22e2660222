"""A `.nemo` file, plain or gzipped, or the folder that it unpacks to.

Weights can be mapped into memory only from a file of their own, so a tar is unpacked into the
cache: its small members at once, and its weights when they are first read.
"""

import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from megatron_ptune.config.limits import MAX_BYTES, Budget, load_yaml
from megatron_ptune.config.section import MAX_RANKS
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.specs.layout import Layout
from megatron_ptune.utils.atomic import atomic_write, explained_write_errors, write_atomically
from megatron_ptune.utils.cache import (
    UNPACKED_MARKS,
    cache_folder,
    cache_key,
    entry_path,
    file_lock,
    lock_path,
    mark_used,
)
from megatron_ptune.utils.text_files import TextFile, open_binary

CONFIG, WEIGHTS = "model_config.yaml", "model_weights.ckpt"

_UNSUPPORTED = {
    "adapter_metadata.json": "a NeMo 2 adapter (it has adapter_metadata.json)",
    "context": "a NeMo 2 checkpoint",
    "model_weights": "a distributed checkpoint (it has model_weights/)",
}


def is_nemo(name: str | Path) -> bool:
    path = Path(name).expanduser()
    marks = (CONFIG, "context/model.yaml", "adapter_metadata.json", "weights/adapter_metadata.json")
    return path.suffix == ".nemo" or any((path / mark).exists() for mark in marks)


def _unpacking_folder(archive: Path) -> Path:
    """In the cache, under a name that changes whenever the file does."""
    open_binary(archive).close()  # for its message, if the file cannot be read
    status = archive.stat()
    key = cache_key(str(archive.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return entry_path(cache_folder(), "nemo", key)


class NemoArchive(ModelFolder):
    def __init__(self, name: str, setting: str = "model.language_model_path") -> None:
        self._path = Path(name).expanduser()
        root = self._path if self._path.is_dir() else _unpacking_folder(self._path)
        self._root, self._setting, self.name = root, setting, name
        self._unpack(weights=False)
        if root != self._path:
            mark_used(root)
        super().__init__(str(root), setting)
        self.name = name
        self._refuse_other_kinds([str(path.relative_to(root)) for path in root.glob("*/*")])
        self.config = self._read_config()
        self.layout = Layout(self._parallel_size("tensor"), self._parallel_size("pipeline"))
        if self.layout.world_size > MAX_RANKS:
            raise self.error(f"its {CONFIG} names more than {MAX_RANKS:,} ranks. Copy it again")

    def artifact(self, cited: str) -> Path:
        """A file that the config names: `nemo:NAME` is inside, and another may be."""
        name = PurePosixPath(cited.removeprefix("nemo:")).name
        path = self.find(name) or next(self._root.glob(f"*_{name}"), Path(cited))
        if not path.is_file():
            raise self.error(f"its tokenizer file {cited} is missing. Name one in model.tokenizer")
        return path

    def shards(self) -> list[list[Path]]:
        """For each pipeline stage, each TP rank's weights."""
        self._unpack(weights=True)
        if (self._root / WEIGHTS).exists():
            return [[self._root / WEIGHTS]]
        layout, tensor = self.layout, self.layout.tensor
        names = [f"{layout.rank_folder(rank)}/{WEIGHTS}" for rank in range(layout.world_size)]
        for name in names:
            if not self.find(name):
                raise self.error(f"has no {name}, which its config calls for. Copy it again")
        paths = [self._root / name for name in names]
        return [paths[start : start + tensor] for start in range(0, len(paths), tensor)]

    def fetch_weights(self) -> None:
        self._unpack(weights=True)

    def missing_weights(self) -> list[str]:
        return [WEIGHTS] if self._path.is_dir() and not any(self._path.rglob(WEIGHTS)) else []

    def _parallel_size(self, kind: str) -> int:
        value = self.config.get(f"{kind}_model_parallel_size")
        return value if isinstance(value, int) and value > 0 else 1

    def _read_config(self) -> dict[str, Any]:
        path = self.find(CONFIG)
        if path is None:
            raise self.error(f"has no {CONFIG}. Name an archive that NeMo 1.x saved")
        with TextFile(path, max_bytes=MAX_BYTES) as file:
            text = file.read()
        origin = f"{self.name}: {CONFIG}"
        try:
            config = load_yaml(text, origin)
        except (yaml.YAMLError, RecursionError, ValueError):
            config = None
        Budget(origin).add_tree(config)  # aliases may nest it deeper than it is written
        if not isinstance(config, dict):
            raise self.error(f"its {CONFIG} is damaged. Copy it again")
        return config

    def _refuse_other_kinds(self, members: list[str]) -> None:
        parts = {part for member in members for part in PurePosixPath(member).parts}
        if (self._root / "adapter_metadata.json").exists():
            parts.add("adapter_metadata.json")
        for mark, kind in _UNSUPPORTED.items():
            if mark in parts:
                raise self.error(
                    f"this is {kind}, which cannot be read yet. Convert the model to a Hugging "
                    "Face checkpoint"
                )

    def _unpack(self, *, weights: bool) -> None:
        done = self._root / UNPACKED_MARKS["weights" if weights else "settings"]
        if self._path.is_dir() or done.exists():
            return
        with explained_write_errors(self._root):
            self._root.mkdir(parents=True, exist_ok=True)
        with file_lock(lock_path(self._root)), self._opened() as tar:
            if done.exists():  # another process did it while this one waited for the lock
                return
            for member in tar:
                name = PurePosixPath(member.name)
                self._refuse_other_kinds([member.name])
                if name.is_absolute() or ".." in name.parts:
                    raise self.error(f"its member {member.name!r} points outside it. Do not use it")
                if name.name == CONFIG and member.size > MAX_BYTES:
                    raise self.error(f"its {CONFIG} has over {MAX_BYTES:,} bytes. Do not use it")
                source = tar.extractfile(member) if member.isreg() else None
                if source is not None and (name.name == WEIGHTS) == weights:
                    with explained_write_errors(self._root):
                        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
                    with atomic_write(self._root / name) as target:
                        shutil.copyfileobj(source, target)
            write_atomically(done, b"")

    @contextmanager
    def _opened(self) -> Iterator[tarfile.TarFile]:
        try:
            with tarfile.open(self._path) as tar:
                yield tar
        except (tarfile.TarError, EOFError, OSError, zlib.error):
            raise self.error("it is cut short, or is no NeMo archive. Copy it again") from None
