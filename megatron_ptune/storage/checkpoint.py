"""All that a run needs to go on, and never the backbone. See docs/formats.md."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from megatron_ptune.config.schema import Config
from megatron_ptune.specs.prompt import Prompt
from megatron_ptune.specs.vocabulary import SpecialTokens
from megatron_ptune.storage.archive import BackboneRecord
from megatron_ptune.storage.manifest import explained_damage, sealed, verified
from megatron_ptune.storage.shards import Arrays, Sharding, Shards, decode, encode, without_prefix
from megatron_ptune.utils.atomic import sync_folder
from megatron_ptune.utils.errors import UserError


class Progress(BaseModel):
    """How far a run has come. With the seed, `step` and `consumed_samples` are its random state."""

    step: int = 0
    consumed_samples: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    validation_is_due: bool = False
    validations: dict[int, dict[str, Any]] = {}
    """The scores so far, by step, as in metrics.jsonl: a loss that was not finite is None."""


class RunState(BaseModel):
    progress: Progress
    loss_scale: dict[str, int | float]
    backbone: BackboneRecord
    special_tokens: SpecialTokens
    digests: dict[str, str]
    """Of the inputs that the config only names: the rows, and the archive that was restored."""
    chosen: list[str]
    """The settings whose values the run chose for itself."""
    sharding: Sharding


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    state: RunState
    shards: Shards
    """`parameters/NAME` and `optimizer/NAME/KEY`."""
    last_prompts: dict[str, Prompt]
    best_prompts: dict[str, Prompt]
    tokenizer: str


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Write into a new folder, through to the disk."""
    prompts = {
        f"{which}/{task}/{name}": array
        for which, own in (("last", checkpoint.last_prompts), ("best", checkpoint.best_prompts))
        for task, prompt in own.items()
        for name, array in prompt.items()
    }
    files = {
        "config.json": checkpoint.config.model_dump_json(indent=1).encode(),
        "state.json": checkpoint.state.model_dump_json(indent=1).encode(),
        "tokenizer.json": checkpoint.tokenizer.encode(),
        "prompts.safetensors": encode(prompts),
        **checkpoint.shards.to_files(),
    }
    for name, content in sealed("checkpoint", files).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(path.parent)
    sync_folder(folder)


def read_checkpoint(folder: Path) -> Checkpoint:
    def read(name: str) -> bytes | None:
        try:
            return (folder / name).read_bytes() if (folder / name).is_file() else None
        except OSError as error:
            raise UserError(f"{folder / name} cannot be read: {error.strerror}.") from None

    files = verified("checkpoint", folder, read)
    with explained_damage(folder):
        state = RunState.model_validate_json(files["state.json"])
        prompts = decode(files["prompts.safetensors"])
        return Checkpoint(
            Config.model_validate_json(files["config.json"]),
            state,
            Shards.from_files(state.sharding, files),
            _by_task(without_prefix("last/", prompts)),
            _by_task(without_prefix("best/", prompts)),
            files["tokenizer.json"].decode(),
        )


def _by_task(arrays: Arrays) -> dict[str, Prompt]:
    prompts: dict[str, Prompt] = {}
    for key, array in sorted(arrays.items()):
        task, _, name = key.rpartition("/")
        prompts.setdefault(task, {})[name] = array
    return prompts
