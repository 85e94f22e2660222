"""A model's `system_fingerprint`, which tells its versions apart."""

import hashlib
from dataclasses import replace

import numpy as np

from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec


def system_fingerprint(backbone: str, task: TaskSpec, prompt: Prompt | None = None) -> str:
    """Returns a digest of a task's settings and arrays, and of what identifies its backbone.

    It is the same under any name, in any archive and after a restart.
    """
    unnamed = replace(task, name="", template=replace(task.template, former_name=None))
    digest = hashlib.sha256(f"{backbone} {unnamed!r}".encode(errors="backslashreplace"))
    for name, array in sorted((prompt or {}).items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(array).data)
    return f"fp_{digest.hexdigest()[:12]}"
