"""What a script can do while a run trains."""

from collections.abc import Mapping
from typing import Any


class Callback:
    """A base class whose methods do nothing. Under torchrun, every rank calls its own."""

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        """Receives a step's line of metrics.jsonl."""

    def on_validation(self, metrics: Mapping[str, Any]) -> None:
        """Receives a validation's line of metrics.jsonl."""

    def should_stop(self) -> bool:
        """Returns whether the run is to validate and finish now. It is asked before each step."""
        return False
