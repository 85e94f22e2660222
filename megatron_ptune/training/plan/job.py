"""A training job: what can be checked without the backbone, the data or the ranks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_ptune.config.schema import Config
from megatron_ptune.config.specs.external import ExternalEncoder
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.yaml_io import ConfigSource, origin_of, to_yaml
from megatron_ptune.data.readers.file_names import SPOOL_SUFFIX
from megatron_ptune.data.speech import open_encoder
from megatron_ptune.formats.config_files.named_files import function_files, quoted_files
from megatron_ptune.formats.config_files.reading import completed, read_as_given
from megatron_ptune.formats.storage.archive import Archive, StoredTask
from megatron_ptune.formats.storage.private_texts import text_sources
from megatron_ptune.formats.storage.run_folder import RunFolder
from megatron_ptune.inference.evaluation.custom_metric import MetricFunction
from megatron_ptune.tasks.objective import private_keys
from megatron_ptune.tasks.resolve.requests import complete_requests
from megatron_ptune.tasks.resolve.splits import token_cache_for
from megatron_ptune.training.callbacks import Callback
from megatron_ptune.training.plan.restore import (
    existing_tasks,
    read_restored,
    requests_beside,
    restored_model,
)
from megatron_ptune.utils.cache import entry_pattern
from megatron_ptune.utils.permissions import OWNER, Readers, readers_of


@dataclass(frozen=True)
class Job:
    """A run's complete config, and the stored tasks and files that it names."""

    config: Config
    """The config with what the archive supplies, and with the lists of tasks complete."""
    restored: Archive | None
    """The archive that `model.restore_path` names."""
    existing_tasks: Mapping[str, StoredTask]
    """Those of its tasks that the run keeps."""
    requests: Mapping[str, TaskRequest]
    """Every other task that a row may name."""
    config_for_ranks: str
    """YAML from which `read_job` gives this job again."""
    inputs: tuple[Path, ...]
    """The user's files that it reads, besides the backbone."""
    readers: Readers
    """Those who can read all of its rows and its private texts."""
    copies: Mapping[Path, Path]
    """For each file of rows from Python, the run's own copy, so that it needs no cache."""
    source: ConfigSource
    overrides: Sequence[str]
    varied: Mapping[str, Sequence[str]] | None = None
    """In a sweep, each key's values as overrides spell them. Without a key, it varies the rate."""
    metric: MetricFunction | None = None
    """A function from Python, in place of `model.metric_function`."""
    callbacks: Sequence[Callback] = ()

    def with_overrides(self, overrides: Sequence[str]) -> "Job":
        """Returns the job of one of a sweep's candidates."""
        job = read_job(self.source, [*self.overrides, *overrides])
        return replace(job, metric=self.metric, callbacks=self.callbacks)

    @property
    def new_tasks(self) -> list[TaskRequest]:
        """The tasks that train, in the order of `model.new_tasks`."""
        return [self.requests[name] for name in self.config.model.new_tasks]

    @property
    def starts(self) -> dict[str, StoredTask]:
        """For each new task that starts from a stored one, that one."""
        stored = {} if self.restored is None else self.restored.tasks
        return {x.name: stored[x.init_from_task] for x in self.new_tasks if x.init_from_task}

    @property
    def tasks_taken_over(self) -> list[StoredTask]:
        """The stored tasks that the run keeps, or starts a prompt from."""
        tasks = (*self.existing_tasks.values(), *self.starts.values())
        return list({task.spec.name: task for task in tasks}.values())

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.run_folder, self.readers)

    @property
    def cache_folder(self) -> Path:
        return token_cache_for(self.config.model.data).folder

    @property
    def external_encoder(self) -> ExternalEncoder:
        return open_encoder(self.config.model.speech_encoder, self.cache_folder)

    @property
    def max_seconds(self) -> float | None:
        return self.config.trainer.max_time

    @property
    def may_resume(self) -> bool:
        return self.config.exp_manager.resume_if_exists


def read_job(source: ConfigSource, overrides: Sequence[str] = ()) -> Job:
    """Returns the job that a config and its overrides describe."""
    given = read_as_given(source, overrides)
    config = completed(given, origin_of(source))
    restored = read_restored(config)
    model, existing = config.model, {}
    tasks = list(map(TaskRequest.of, model.task_templates))
    if restored is not None:
        model = restored_model(model, restored)
        existing, tasks = existing_tasks(model, restored), requests_beside(model, restored)
    model, requests = complete_requests(model, tasks)
    config = config.with_values({"model": model})
    file = None if isinstance(source, Mapping) else Path(source).expanduser().absolute()
    settings = model.model_dump(mode="json")
    # Completing a template drops the name of a private text's file.
    settings["task_templates"] += [task.model_dump() for task in given.model.task_templates]
    settings["task_templates"] += [task.settings() for task in existing.values()]
    settings["task_templates"] += [{**task.options, **task.files} for task in requests.values()]
    quoted = quoted_files(settings)
    if restored is not None:
        quoted += text_sources(restored, Path(model.restore_path or ""))
    folder = Path(config.run_folder).expanduser()
    readers = readers_of(quoted, folder)
    if any(task.options.get(x) for task in given.model.task_templates for x in private_keys()):
        readers &= OWNER if file is None else readers_of([file], folder)
    inputs = (*quoted, *function_files(settings), *([] if file is None else [file]))
    return Job(
        config=config,
        restored=restored,
        existing_tasks=existing,
        requests=requests,
        config_for_ranks=to_yaml(given.model_dump(mode="json", exclude_unset=True)),
        inputs=inputs,
        readers=readers,
        copies=_own_copies(inputs, folder),
        source=source,
        overrides=overrides,
    )


def leave_task_config(header: str, settings: Mapping[str, Any], folder: Path) -> Path:
    """Write a config that was chosen for some rows into their run's folder, and return its path."""
    quoted = quoted_files(settings["model"])
    content = (header + to_yaml(settings)).encode(errors="backslashreplace")
    return RunFolder(folder, readers_of(quoted, folder)).leave_task_config(content, quoted)


def _own_copies(inputs: Iterable[Path], folder: Path) -> dict[Path, Path]:
    data, pattern = folder.absolute() / "data", f"{entry_pattern('rows')}/*{SPOOL_SUFFIX}"
    places = {x: data / x.parent.name / x.name for x in inputs if x.match(pattern) and x.is_file()}
    return {source: place for source, place in places.items() if source != place}
