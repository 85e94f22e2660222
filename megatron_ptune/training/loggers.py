"""Where a run's metrics go: its folder, the console, and the dashboards that are asked for.

TensorBoard, Weights & Biases and MLflow are optional extras.
"""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from megatron_ptune.config.experiment import MlflowConfig, WandbConfig
from megatron_ptune.formats.storage.run_folder import RunFolder
from megatron_ptune.training.console_logger import ConsoleLogger
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.utils.atomic import explained_write_errors, write_atomically
from megatron_ptune.utils.errors import RunInterruptedError, UserError
from megatron_ptune.utils.nested import flattened

_NOT_IN_A_NAME = re.compile(r"[^\w\- /]")


class MetricsLogger(Protocol):
    """A destination for a run's metrics."""

    def log(self, line: Mapping[str, Any]) -> None:
        """Record a line of metrics.jsonl: a step's, or a validation's."""


@contextmanager
def open_loggers(
    plan: RunPlan, settings: Mapping[str, Any], folder: RunFolder, steps_done: int
) -> Iterator[list[MetricsLogger]]:
    """Open the run's loggers, on the leader. `settings` are the resolved config."""
    output = plan.output
    with ExitStack() as stack:
        dashboards = []  # each with whether it has seen this run before
        if output.tensorboard:
            dashboards.append(
                (folder.tensorboard.exists(), _tensorboard_logger(folder, steps_done))
            )
        if output.wandb is not None:
            opening = _wandb_logger(output.wandb, output.name, settings, folder)
            dashboards.append((folder.wandb_id.exists(), opening))
        if output.mlflow is not None:
            opening = _mlflow_logger(output.mlflow, output.name, settings, folder)
            dashboards.append((folder.mlflow_id.exists(), opening))
        loggers: list[MetricsLogger] = [folder]
        for is_known, opening in dashboards:
            loggers.append(stack.enter_context(opening))
            for line in () if is_known else folder.read_metrics():  # as a sweep's winner has
                loggers[-1].log(line)
        console = ConsoleLogger(plan.loop.schedule.total_steps, output.steps_per_line)
        yield [*loggers, stack.enter_context(console)]


@dataclass(frozen=True)
class _DashboardLogger:
    """A logger that passes each line's numbers on to a dashboard."""

    write: Callable[[int, dict[str, float]], None]

    def log(self, line: Mapping[str, Any]) -> None:
        numbers = {
            key: x
            for key, x in flattened(line, separator="/").items()
            if isinstance(x, int | float)
        }
        self.write(int(numbers.pop("step")), numbers)


@contextmanager
def _tensorboard_logger(folder: RunFolder, steps_done: int) -> Iterator[_DashboardLogger]:
    """Open a logger that writes TensorBoard's events into the run's folder."""
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    # Purging hides the steps that an earlier attempt took after its last checkpoint.
    with SummaryWriter(folder.tensorboard, purge_step=steps_done + 1, flush_secs=10) as writer:
        yield _DashboardLogger(write)


@contextmanager
def _wandb_logger(
    options: WandbConfig, run_name: str, settings: Mapping[str, Any], folder: RunFolder
) -> Iterator[_DashboardLogger]:
    """Open a logger to Weights & Biases. A resumed run continues under its earlier id."""
    import wandb

    id_file = folder.wandb_id
    if not id_file.exists():
        with explained_write_errors(folder.wandb):
            folder.wandb.mkdir(exist_ok=True)
        write_atomically(id_file, secrets.token_hex(8).encode())
    try:
        run = wandb.init(
            dir=folder.path,
            id=id_file.read_text(),
            resume=None if options.offline else "allow",
            mode="offline" if options.offline else None,
            config=dict(settings),
            settings=wandb.Settings(console="off", quiet=True),
            name=options.name or run_name,
            **options.model_dump(mode="json", exclude={"offline", "name"}),
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases could not start ({error}). Run `wandb login`, or set "
            "exp_manager.wandb_logger_kwargs.offline=true."
        ) from None
    with run:
        # Its own step counter cannot go back to a checkpoint.
        run.define_metric("*", step_metric="step")
        yield _DashboardLogger(lambda step, numbers: run.log(numbers | {"step": step}))


@contextmanager
def _mlflow_logger(
    options: MlflowConfig, run_name: str, settings: Mapping[str, Any], folder: RunFolder
) -> Iterator[_DashboardLogger]:
    """Open a logger to MLflow. A resumed run continues under its earlier id."""
    from mlflow import MlflowClient, MlflowException
    from mlflow.entities import Metric, Param

    try:
        client = MlflowClient(options.tracking_uri)
        if not folder.mlflow_id.exists():
            name = options.experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME", "ptune")
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
            run = client.create_run(experiment, run_name=options.run_name or run_name)
            params = [Param(key, str(value)) for key, value in flattened(settings).items()]
            client.log_batch(run.info.run_id, params=params)
            write_atomically(folder.mlflow_id, run.info.run_id.encode())
        run_id = folder.mlflow_id.read_text()
        client.update_run(run_id, "RUNNING")
    except MlflowException as error:
        raise UserError(
            f"MLflow could not start ({error.message}). Check "
            "exp_manager.mlflow_logger_kwargs.tracking_uri."
        ) from None

    def write(step: int, numbers: dict[str, float]) -> None:
        now = int(1000 * time.time())
        metrics = [Metric(_NOT_IN_A_NAME.sub("_", key), x, now, step) for key, x in numbers.items()]
        client.log_batch(run_id, metrics, synchronous=False)

    status = "FAILED"
    try:
        yield _DashboardLogger(write)
        status = "FINISHED"
    except RunInterruptedError:
        status = "KILLED"
        raise
    finally:
        client.set_terminated(run_id, status)  # which first sends what is waiting
