"""The table of model families, from their registry."""

import re
import sys
from collections import defaultdict

from benchmarks.markdown import grid
from megatron_ptune.model.families.family import FAMILIES
from megatron_ptune.pretrained.text_model import TEXT_TYPES


def families() -> str:
    """Each family is named by the start of its module's docstring."""
    by_summary = defaultdict(list)
    for model_type, family in FAMILIES.items():
        if family.config_name == "config.json":
            summary = sys.modules[family.describe.__module__].__doc__ or ""
            by_summary[re.split(r":|\.$", summary, flags=re.MULTILINE)[0]].append(model_type)
    described = [*sorted(by_summary.items()), ("The text model of a multimodal one", TEXT_TYPES)]
    rows = [(", ".join(f"`{x}`" for x in sorted(types)), summary) for summary, types in described]
    return grid(["`model_type`", "Models"], rows)
