"""Copies of the metrics for TensorBoard and Weights & Biases, which are optional extras."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from megatron_ptune.config.experiment import ExperimentConfig
from megatron_ptune.config.schema import Config
from megatron_ptune.storage.run_folder import RunFolder
from megatron_ptune.utils.atomic import explained_write_errors, write_atomically
from megatron_ptune.utils.errors import UserError

Log = Callable[[int, dict[str, float]], None]


def check_dashboards(manager: ExperimentConfig) -> None:
    for package in ("tensorboard", "wandb"):
        if getattr(manager, f"create_{package}_logger") and find_spec(package) is None:
            raise UserError(
                f"exp_manager.create_{package}_logger needs the `{package}` extra: pip install "
                f"{package}. Or turn it off; metrics.jsonl is written either way."
            )


@contextmanager
def open_dashboards(
    config: Config, folder: RunFolder, steps_done: int
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that takes a line of metrics.jsonl."""
    manager, logs = config.exp_manager, []
    with ExitStack() as held:
        if manager.create_tensorboard_logger:
            logs.append(held.enter_context(_tensorboard(folder, steps_done)))
        if manager.create_wandb_logger:
            logs.append(held.enter_context(_wandb(config, folder)))

        def log(line: Mapping[str, Any]) -> None:
            numbers = {key: x for key, x in line.items() if isinstance(x, int | float)}
            for task, scores in line.get("tasks", {}).items():
                numbers |= {f"tasks/{task}/{key}": x for key, x in scores.items()}
            step = int(numbers.pop("step"))
            for own in logs:
                own(step, numbers)

        yield log


@contextmanager
def _tensorboard(folder: RunFolder, steps_done: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    # Purging hides the steps that an earlier attempt took after its last checkpoint.
    with SummaryWriter(folder.tensorboard, purge_step=steps_done + 1, flush_secs=10) as writer:
        yield log


@contextmanager
def _wandb(config: Config, folder: RunFolder) -> Iterator[Log]:
    import wandb

    options, id_file = config.exp_manager.wandb_logger_kwargs, folder.wandb / "run_id"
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
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(console="off", quiet=True),
            name=options.name or config.name,
            **options.model_dump(exclude={"offline", "name"}),
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases could not start ({error}). Run `wandb login`, or set "
            "exp_manager.wandb_logger_kwargs.offline=true."
        ) from None
    with run:
        # Its own step counter cannot go back to a checkpoint.
        run.define_metric("*", step_metric="step")
        yield lambda step, numbers: run.log(numbers | {"step": step})
