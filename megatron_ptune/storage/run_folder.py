"""A run's folder: its resolved config, its metrics and how it ended."""

import json
import math
from pathlib import Path
from typing import Any

from megatron_ptune.config.loading import to_yaml
from megatron_ptune.config.schema import Config
from megatron_ptune.errors import UserError
from megatron_ptune.storage.atomic import explained_write_errors, write_whole


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.archive = self.path / "prompts.ptune"
        self.metrics = self.path / "metrics.jsonl"

    def create(self) -> None:
        if self.metrics.exists():
            raise UserError(
                f"{self.path} already holds a run. Set exp_manager.explicit_log_dir to another."
            )
        with explained_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)

    def write_config(self, config: Config) -> None:
        write_whole(self.path / "config.yaml", to_yaml(config).encode())

    def log(self, line: dict[str, Any]) -> None:
        with explained_write_errors(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_with_nulls(line)) + "\n")


def _with_nulls(value: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
