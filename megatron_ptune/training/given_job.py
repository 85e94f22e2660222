"""From the arguments of `train` to its job."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.yaml_io import as_override, backbone_override
from megatron_ptune.data.spool import with_spooled_rows
from megatron_ptune.parallel.slurm import adopt_slurm_rank
from megatron_ptune.parallel.turns import api_lock
from megatron_ptune.training.auto.config_writing import choose_config, leave_config
from megatron_ptune.training.auto.continuing import continuing_config
from megatron_ptune.training.auto.method_choice import method_overrides
from megatron_ptune.training.plan.job import Job, read_job
from megatron_ptune.utils import call_arguments as check
from megatron_ptune.utils.cache import cache_folder
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_CHOSEN_FROM = {
    "model.global_batch_size": "trainer.max_steps",
    "trainer.max_steps": "trainer.val_check_interval",
    "trainer.max_epochs": "trainer.val_check_interval",
}


def job_for(
    config: Any,
    overrides: Sequence[str],
    *,
    restart: bool,
    varied: Collection[str] | None = None,
    backbone: Any = None,
    data: Any = None,
    target: Any = None,
    inputs: Any = None,
    method: Any = None,
    output: Any = None,
    teacher_prompt_file: Any = None,
    parent: Any = None,
    reward: Any = None,
) -> Job:
    """Returns the job of a config, of a parent run, or of a backbone and some rows.

    `varied` has the keys of a sweep, which leaves no task.yaml since no candidate has won yet.
    """
    backbone, output, teacher, parent = (
        None if value is None else check.as_path(name, value)
        for name, value in [
            ("backbone", backbone),
            ("output", output),
            ("teacher_prompt_file", teacher_prompt_file),
            ("parent", parent),
        ]
    )
    if not isinstance(reward, str | None):
        raise check.wrong_type("reward", reward, "FILE.py:NAME, or a metric's name")
    overrides = [*method_overrides(method), *overrides, *backbone_override(backbone)]
    if output is not None:
        overrides.append(as_override("exp_manager.explicit_log_dir", output))
    chooses = any(x is not None for x in (target, inputs, method, teacher))
    adopt_slurm_rank()
    if parent is None and data is None and reward is None and not chooses:
        config = check.as_config(with_spooled_rows(config, cache_folder()))
    else:
        has_rows = backbone is not None and not (data is None and teacher is None)
        if config is not None or output is None or (chooses if parent else not has_rows):
            raise UserError(
                "Give train() a config, or else backbone, data and output, or else parent, data "
                "and output."
            )
        folder = Path(output).expanduser()
        if parent is None:
            resumed = None if restart else folder
            chosen = choose_config(
                data, target, inputs, overrides, teacher, folder, resumed, reward
            )
        else:
            chosen = continuing_config(parent, data, overrides, folder, reward)
        if varied is None:
            config = leave_config(chosen, folder)
        else:
            _check_length_is_given(varied, overrides)
            logger.info(chosen.description)
            config = as_literal(chosen.settings)
        overrides = []
    with api_lock():
        return read_job(config, overrides)


def _check_length_is_given(varied: Collection[str], overrides: Sequence[str]) -> None:
    """One config is chosen for all candidates, so nothing that it follows from may vary."""
    keys = {override.partition("=")[0] for override in overrides}
    for key, chosen in _CHOSEN_FROM.items():
        if key in varied and chosen not in keys:
            raise UserError(f"Without a config, {chosen} follows from {key}. Give it too.")
