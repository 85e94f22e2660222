"""What archives and checkpoints share: named files under a manifest of version and checksums."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import ValidationError
from safetensors import SafetensorError

from megatron_ptune.utils.errors import UserError

Kind = Literal["archive", "checkpoint"]
Files = dict[str, bytes]

FORMAT_VERSIONS: dict[Kind, int] = {"archive": 1, "checkpoint": 1}
MANIFEST = "manifest.json"


class DamagedError(UserError):
    """Stored files that are not what was written."""


def sealed(kind: Kind, files: Mapping[str, bytes]) -> Files:
    """The files, after a manifest that vouches for them."""
    manifest = {
        "format": f"megatron-ptune {kind}",
        "format_version": FORMAT_VERSIONS[kind],
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    return {MANIFEST: json.dumps(manifest, indent=1).encode(), **files}


def verified(kind: Kind, path: Path, read: Callable[[str], bytes | None]) -> Files:
    """The files that the manifest lists. `read` gives a file's content, or None if it is absent."""
    with explained_damage(path):
        manifest = json.loads(read(MANIFEST) or "{}")
        if manifest.get("format") != f"megatron-ptune {kind}":
            raise DamagedError(f"{path} is not a megatron-ptune {kind}: it has no such manifest.")
        if manifest["format_version"] > FORMAT_VERSIONS[kind]:
            raise UserError(
                f"{path} has format version {manifest['format_version']}, and this release reads "
                f"up to {FORMAT_VERSIONS[kind]}. Upgrade megatron-ptune."
            )
        files = {}
        for name, checksum in manifest["sha256"].items():
            content = None if points_outside(name) else read(name)
            if content is None or hashlib.sha256(content).hexdigest() != checksum:
                fault = "is missing" if content is None else "fails its checksum"
                raise DamagedError(f"{path} is damaged: {name} {fault}.")
            files[name] = content
    return files


def points_outside(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/") or "\\" in name


@contextmanager
def explained_damage(path: Path) -> Iterator[None]:
    """For code that takes stored content apart, and would trip over content of another shape."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise DamagedError(f"{path} is damaged: {place}: {first['msg']}.") from None
    except (
        AttributeError,
        LookupError,
        RecursionError,
        SafetensorError,
        TypeError,
        ValueError,
    ) as error:
        raise DamagedError(f"{path} is damaged ({type(error).__name__}: {error}).") from None
