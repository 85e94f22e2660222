"""Which runs a sweep tries, and what they must have in common."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from megatron_ptune.config.specs.scales import Scales
from megatron_ptune.config.yaml_io import as_override, listed_values
from megatron_ptune.training.plan.job import Job, read_job
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.utils.call_arguments import wrong_type
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.nested import flattened
from megatron_ptune.utils.plain_values import plain_copy

Varied = Mapping[str, Sequence[str]]

_MAX_CANDIDATES = 64
_RATE_FACTORS = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)
_SHARED_KEYS = re.compile(
    r"name|exp_manager\..*|trainer\.(devices|num_nodes|accelerator|timeout|max_time)"
    r"|model\.(language_model_.*|.*parallel.*|speech_encoder|metric_function)"
)


def split_overrides(overrides: Sequence[str], vary: Any) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the overrides that have one value, and the values of `vary` and each `KEY=A,B,C`."""
    fixed, varied, given = [], {}, plain_copy({} if vary is None else vary)
    if not (isinstance(given, dict) and all(isinstance(x, list | tuple) for x in given.values())):
        raise wrong_type("vary", vary, "a mapping with a list of values for each key")
    for key, values in given.items():
        varied[str(key)] = [as_override(str(key), x).partition("=")[2] for x in values]
    for override in overrides:
        key = override.partition("=")[0]
        if len(values := listed_values(override)) > 1:
            if key in varied:
                raise UserError(f"{key} is varied twice. Give all its values at once.")
            varied[key] = values
        else:
            fixed.append(override)
    return fixed, varied


def combinations(varied: Varied) -> list[tuple[str, ...]]:
    """Returns each candidate's overrides."""
    for key, values in varied.items():
        if len(set(values)) < max(2, len(values)):
            raise UserError(f"{key}: a sweep needs two or more values, and each only once.")
    if (count := math.prod(map(len, varied.values()))) > _MAX_CANDIDATES:
        raise UserError(
            f"That makes {count:,} candidates, and a sweep takes {_MAX_CANDIDATES}. "
            "Give fewer values."
        )
    return list(product(*([f"{key}={x}" for x in values] for key, values in varied.items())))


def listed_overrides(job: Job, resolved_config: str) -> list[str]:
    """Returns each `KEY=A,B,C` with which a file of the job's resolved config is the same sweep."""
    varied = job.varied or {}
    listed = [f"{key}={','.join(values)}" for key, values in varied.items()]
    if split_overrides(listed, None)[1] != varied or any(
        read_job(resolved_config, x).config != job.with_overrides(x).config
        for x in combinations(varied)
    ):
        raise UserError(
            "Ranks that trainer.devices starts cannot vary a template, or a key that a ${...} "
            "refers to. Start them with torchrun."
        )
    return listed


def rates_around(scales: Scales) -> list[tuple[str, ...]]:
    """Returns the overrides of candidates with a run's own rates, and lower and higher ones."""
    by_factor = map(scales.rates, _RATE_FACTORS)
    return [tuple(f"model.optim.{key}={x}" for key, x in rates.items()) for rates in by_factor]


def check_jobs_can_share(jobs: Sequence[Job]) -> None:
    """Refuse candidates that need another backbone, other ranks or another folder."""
    first, *others = (flattened(job.config.model_dump(mode="json")) for job in jobs)
    for key in filter(_SHARED_KEYS.fullmatch, first):
        if any(other.get(key) != first[key] for other in others):
            raise UserError(f"A sweep's candidates share {key}. Give it one value.")


def check_plans_can_share(plans: Sequence[RunPlan]) -> None:
    """Refuse candidates that cannot run on one loaded backbone, or cannot be compared."""
    first, *others = plans
    if first.hyperparameters.rules is None:
        raise UserError("A sweep needs something to train. Give it a prompt or model.lora.")
    if not first.data.validation:
        raise UserError(
            "A sweep compares its candidates on validation rows. Give it model.data.validation_ds "
            "or model.data.validation_share."
        )
    if any(plan.kernels != first.kernels for plan in others):
        raise UserError(
            "A sweep's candidates share one loaded backbone, with its precision, quantisation and "
            "kernels. Give those one value."
        )
    origins = [row.origin for row in first.data.validation.rows]
    if any([row.origin for row in x.data.validation.rows] != origins for x in others):
        raise UserError(
            "These candidates have different validation rows, so their scores would not compare. "
            "Give model.data.validation_ds, and leave it as it is."
        )
