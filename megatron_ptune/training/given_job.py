"""From the arguments of `train` to its job."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def job_for(
    config: Any,
    overrides: Sequence[str],
    *,
    restart: bool,
    backbone: Any = None,
    data: Any = None,
    target: Any = None,
    inputs: Any = None,
    method: Any = None,
    output: Any = None,
    teacher_prompt_file: Any = None,
    parent: Any = None,
) -> Job:
    """Returns the job of a config, of a parent run, or of a backbone and some rows."""
    backbone, output, teacher, parent = (
        None if value is None else check.as_path(name, value)
        for name, value in [
            ("backbone", backbone),
            ("output", output),
            ("teacher_prompt_file", teacher_prompt_file),
            ("parent", parent),
        ]
    )
    overrides = [*method_overrides(method), *overrides, *backbone_override(backbone)]
    if output is not None:
        overrides.append(as_override("exp_manager.explicit_log_dir", output))
    chooses = any(x is not None for x in (target, inputs, method, teacher))
    adopt_slurm_rank()
    if parent is None and data is None and not chooses:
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
            chosen = choose_config(data, target, inputs, overrides, teacher, folder, resumed)
        else:
            chosen = continuing_config(parent, data, overrides, folder)
        config, overrides = leave_config(chosen, folder), []
    with api_lock():
        return read_job(config, overrides)
