"""Data sets on the hub, which `datasets` fetches into Arrow files in its own cache."""

import re
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Self

from megatron_ptune.utils.errors import UserError, suggest
from megatron_ptune.utils.hub import explained_hub_errors, hub_name

_NAME = re.compile(r"datasets/([^:@#]+)(?::([^@#]+))?(?:@([^#]+))?(?:#(.+))?")


@dataclass(frozen=True)
class HubDataset:
    """The parts of `hf://datasets/NAME[:SUBSET][@REVISION][#SPLIT]`."""

    repository: str
    subset: str | None
    revision: str | None
    split: str | None

    @classmethod
    def named(cls, path: str) -> Self | None:
        """Returns the data set that a path stands for, or None for one that is not the hub's."""
        if (name := hub_name(path)) is None:
            return None
        if (parts := _NAME.fullmatch(name)) is None:
            raise UserError(f"{path} is no data set. Write it as hf://datasets/OWNER/NAME#SPLIT.")
        return cls(*parts.groups())

    def splits(self) -> dict[str, list[str]]:
        """Returns the files of each split."""
        return _fetched(self.repository, self.subset, self.revision)

    def files(self) -> list[str]:
        """Returns the files of its split, or of the only one."""
        splits, name = self.splits(), f"hf://datasets/{self.repository}"
        if self.split is None and len(splits) > 1:
            raise UserError(f"{name} has the splits {', '.join(splits)}. Add #SPLIT to its name.")
        split = self.split or next(iter(splits))
        if split not in splits:
            raise UserError(f"{name} has no split {split!r}. {suggest(split, splits)}")
        return splits[split]


@lru_cache(maxsize=16)  # a run asks many times, and must get one revision
def _fetched(repository: str, subset: str | None, revision: str | None) -> dict[str, list[str]]:
    if find_spec("datasets") is None:
        raise UserError("A data set on the hub needs the `datasets` extra: pip install datasets.")
    import datasets  # optional, and slow to import

    with explained_hub_errors(f"datasets/{repository}"):
        try:
            loaded = datasets.load_dataset(repository, subset, revision=revision)
        except (datasets.exceptions.DatasetsError, RuntimeError) as error:
            raise ValueError(error.__cause__ or error) from None
    return {str(name): [x["filename"] for x in rows.cache_files] for name, rows in loaded.items()}
