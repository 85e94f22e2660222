"""`train`, `sweep`, `load`, and the model that `load` returns. docs/python.md is their reference.

torch takes seconds to import, so it waits until the config and the data have been checked.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.config.specs.layout import LayoutError
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.yaml_io import ConfigSource, as_override, backbone_override
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.python_rows import listed_inputs
from megatron_ptune.data.spool import spooled
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.inference.engine.requests import Request
from megatron_ptune.inference.evaluation.custom_metric import MetricFunction, sees_rows
from megatron_ptune.inference.evaluation.scoring import Scored
from megatron_ptune.inference.evaluation.summaries import Scorer
from megatron_ptune.inference.evaluation_job import EvaluationJob
from megatron_ptune.inference.loading.files_in_use import files_of_model
from megatron_ptune.inference.loading.model_plan import ModelPlan, open_bare, open_tuned
from megatron_ptune.inference.predict.call_inputs import (
    answer_inputs,
    is_single,
    repeated,
    requests_for,
)
from megatron_ptune.inference.predict.files import PredictionJob
from megatron_ptune.inference.predict.output_files import check_output
from megatron_ptune.inference.predict.router import RequestRouter, check_task_is_known
from megatron_ptune.parallel.environment import needs_ranks_started
from megatron_ptune.parallel.slurm import adopt_slurm_rank
from megatron_ptune.parallel.turns import api_lock
from megatron_ptune.parallel.watchdog import watchdog
from megatron_ptune.tasks.checks.rows import warn_of_equal_choices
from megatron_ptune.training.callbacks import Callback
from megatron_ptune.training.given_job import job_for
from megatron_ptune.training.launch import launch
from megatron_ptune.training.sweep.candidates import combinations, split_overrides
from megatron_ptune.utils import call_arguments as check
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.plain_values import plain_copy

if TYPE_CHECKING:
    from megatron_ptune.inference.predict.embeds import EmbeddingReader
    from megatron_ptune.inference.predict.predictor import Predictor

logger = get_logger(__name__)

PathLike = str | os.PathLike[str]
Data = PathLike | Sequence[PathLike] | Iterable[Mapping[str, Any]] | Any
"""Files, or rows: an iterable of mappings, or a table."""
Overrides = Sequence[str] | Mapping[str, Any]
"""Texts such as `trainer.max_steps=300`, or values by such keys."""
Input = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def train(
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    restart: bool = False,
    backbone: PathLike | None = None,
    data: Data | None = None,
    target: str | None = None,
    inputs: Sequence[str] | None = None,
    method: str | None = None,
    output: PathLike | None = None,
    teacher_prompt_file: PathLike | None = None,
    parent: PathLike | None = None,
    reward: str | None = None,
    metric: MetricFunction | None = None,
    callbacks: Iterable[Callback] = (),
) -> Path:
    """Tune the prompts that a YAML file or a mapping describes, and return the archive's path.

    Without a config, one is written for `backbone` and `data`, and left in the folder `output`.
    `target` and `inputs` name the fields to predict and to read, where the rows leave a doubt.
    `method` chooses what trains: `prompt`, `prefix`, `lora` or `prefix+lora`.
    With `teacher_prompt_file` the prompt is distilled from that text, and `data` is optional.
    With `parent`, a run or an archive, its tasks go on being tuned with its settings.
    With `reward`, a FILE.py:NAME or a metric, the task learns from the rewards of its own answers.

    A run that is already in the folder is resumed, or with `restart` set aside. A mistake in the
    config or the data raises UserError; a signal or the time limit raises RunInterruptedError,
    after a checkpoint is saved.
    """
    restart, hooks = check.as_switch("restart", restart), _hooks(metric, callbacks)
    job = job_for(
        config,
        _as_overrides(overrides),
        restart=restart,
        backbone=backbone,
        data=data,
        target=target,
        inputs=inputs,
        method=method,
        output=output,
        teacher_prompt_file=teacher_prompt_file,
        parent=parent,
        reward=reward,
    )
    return launch(replace(job, **hooks), restart=restart)


def sweep(
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    restart: bool = False,
    metric: MetricFunction | None = None,
    callbacks: Iterable[Callback] = (),
    **sources: Any,
) -> Path:
    """Train with the best of some settings, and return the archive's path.

    `vary` has each key's values, as does an override `KEY=A,B,C`. Without any, some learning rates
    are tried. The other arguments are those of `train`.
    """
    restart, hooks = check.as_switch("restart", restart), _hooks(metric, callbacks)
    fixed, varied = split_overrides(_as_overrides(overrides), vary)
    # A rate is no reason to choose a prompt for it, as it is in one run.
    firsts = [x for x in combinations(varied)[0] if not x.startswith("model.optim.lr=")]
    job = job_for(config, [*fixed, *firsts], restart=restart, varied=varied, **sources)
    return launch(replace(job, varied=varied, **hooks), restart=restart)


def _hooks(metric: Any, callbacks: Any) -> dict[str, Any]:
    given = list(callbacks) if check.is_iterable(callbacks) else [None]
    if not all(isinstance(callback, Callback) for callback in given):
        raise check.wrong_type("callbacks", callbacks, "a list of megatron_ptune.Callback")
    return {"metric": _as_metric(metric), "callbacks": given}


def _as_metric(metric: Any) -> MetricFunction | None:
    if not (metric is None or callable(metric)):
        raise check.wrong_type("metric", metric, "a function of a prediction and an answer")
    checked: MetricFunction | None = metric
    return checked


def _as_overrides(overrides: Any) -> list[str]:
    if isinstance(overrides, Mapping):
        return [as_override(str(key), value) for key, value in plain_copy(overrides).items()]
    return check.as_overrides(overrides)


def load(
    archive: PathLike | None = None,
    overrides: Overrides = (),
    *,
    backbone: PathLike | None = None,
) -> "TunedModel":
    """Load an archive, a finished run's folder or a checkpoint; with none, a bare `backbone`.

    `overrides` are settings such as the layout. Under torchrun, every rank makes the
    same calls and gets the same results.
    """
    overrides = [*_as_overrides(overrides), *_backbone_override(backbone)]
    path = None if archive is None else check.as_path("archive", archive)
    with api_lock():
        adopt_slurm_rank()
        try:
            plan = open_bare(overrides) if path is None else open_tuned(path, overrides)
        except LayoutError as error:
            raise error.needing_a_launcher() from None
        if needs_ranks_started(plan.placement.layout):
            raise UserError("load() cannot start ranks. Run your script with torchrun.")
        model = TunedModel(plan)
        _ = model.predictor
    return model


def prompt_embeds(
    archive: PathLike,
    inputs: Input | Iterable[Input],
    *,
    task: str | None = None,
    backbone: PathLike | None = None,
) -> Any:
    """Returns what `TunedModel.prompt_embeds` does, reading only the backbone's embeddings."""
    with api_lock():
        plan = open_tuned(check.as_path("archive", archive), _backbone_override(backbone), used=())
    return TunedModel(plan).prompt_embeds(inputs, task=task)


def _backbone_override(backbone: PathLike | None) -> list[str]:
    return [] if backbone is None else backbone_override(check.as_path("backbone", backbone))


class TunedModel:
    """A frozen backbone with its tasks' prompts. `**options` are the keys of `model.inference`.

    Calls from several threads take turns.
    """

    def __init__(self, source: ModelPlan) -> None:
        if not isinstance(source, ModelPlan):
            raise UserError("A TunedModel comes from megatron_ptune.load(archive).")
        self._plan = source
        for task in source.tasks.values():
            warn_of_equal_choices(task, source.tokenizer)

    @property
    def tasks(self) -> list[str]:
        """The names of its tasks."""
        return list(self._plan.tasks)

    @property
    def predictor(self) -> "Predictor":
        """The loaded model, for the package's own use. Its first use loads the weights."""
        return self._loaded[0]

    def generate(
        self,
        inputs: Input | Iterable[Input],
        *,
        task: str | None = None,
        plain: bool = False,
        n: int = 1,
        **options: Any,
    ) -> list[Generation]:
        """Returns `n` results for each input, in order.

        An input is a row of fields, or the text of a task's only field. With `plain`, or on a bare
        backbone, it is a whole prompt, or a row of `prompt` and (for T5) `decoder_prompt`.
        """
        plain, task = check.as_switch("plain", plain), check.as_task(task)
        if plain and task is not None:
            raise UserError("A plain prompt has no task. Give one or the other.")
        router = self._router({} if plain else self._plan.tasks, task, options)
        is_one = is_single(inputs, router)
        # Outside the lock: a generator of inputs is the caller's code, and may wait for a thread.
        given = [inputs] if is_one else listed_inputs(inputs)
        with api_lock():
            requests = requests_for(
                given,
                router,
                self._plan.speech_tasks,
                self._plan.audio_shards,
                may_be_too_long=not is_one,
            )
            requests = repeated(requests, n)
            predictor = self.predictor
            with self._together():
                return answer_inputs(predictor, requests, router.limits)

    def prompt_embeds(self, inputs: Input | Iterable[Input], *, task: str | None = None) -> Any:
        """Returns an input's float32 tensor [tokens, hidden], or for several inputs a list.

        It has the virtual tokens, and is what vLLM takes as `prompt_embeds` and transformers as
        `inputs_embeds`.
        """
        router = self._router(self._plan.tasks, check.as_task(task), {})
        is_one = is_single(inputs, router)
        given = [inputs] if is_one else listed_inputs(inputs)
        with api_lock():
            requests = requests_for(given, router, self._plan.speech_tasks, self._plan.audio_shards)
            vectors = [self._embedding_reader.embed(x) for x in requests if isinstance(x, Request)]
        return vectors[0] if is_one else vectors

    def tensors(self, task: str | None = None) -> dict[str, Any]:
        """Returns copies of a task's trained arrays as tensors, by their names in an archive."""
        import torch

        task, prompts = check.as_task(task), self._plan.prompts
        check_task_is_known(task, self._plan.tasks)
        if task is None and len(self.tasks) != 1:
            raise UserError(f"Name one of the tasks: {', '.join(self.tasks) or 'there is none'}.")
        return {name: torch.tensor(x) for name, x in prompts.get(task or self.tasks[0], {}).items()}

    def predict(
        self,
        data: Data,
        output: PathLike,
        *,
        task: str | None = None,
        force: bool = False,
        **options: Any,
    ) -> int:
        """Write each row's answer in the format that `output` ends in, and return their count.

        A file that is not an earlier output is replaced only with `force`, and an input never.
        """
        force = check.as_switch("force", force)
        task, output = check.as_task(task), Path(check.as_path("output", output)).expanduser()
        router = self._router(self._plan.tasks, task, options)
        with self._sources(data, task) as sources, api_lock():
            in_use = files_of_model(self._plan, [source.pattern for source in sources])
            check_output(output, in_use, force=force)
            job = PredictionJob(sources, output, router)
            rows = job.check()
            predictor = self.predictor
            with self._together():
                job.write(predictor, rows)
        return rows

    def evaluate(
        self,
        data: Data,
        *,
        task: str | None = None,
        metric: MetricFunction | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Returns `rows`, `loss` and every metric, and the same under `tasks` and `files`.

        `metric(prediction, answer)` gives a number, whose mean is `custom`. It may take a `row`.
        """
        scored = self.score_rows(data, task, options, _as_metric(metric))
        return Scorer(self._plan.tasks.values(), metric).full_report(scored)

    def score_rows(
        self,
        data: Data,
        task: str | None,
        options: Mapping[str, Any],
        metric: MetricFunction | None,
    ) -> list[Scored]:
        """Returns the scored rows that `evaluate` sums up, for the package's own use."""
        task = check.as_task(task)
        if self._plan.tasks:
            check_task_is_known(task, self._plan.tasks)
        with self._sources(data, task) as sources, api_lock():
            job = EvaluationJob(
                self._plan,
                sources,
                lambda x: self._router(x, task, options),
                keep_fields=sees_rows(metric),
            )
            predictor, backbone = self._loaded
            with self._together():
                return job.score(predictor, backbone.fingerprint)

    @cached_property
    @api_lock()
    def _loaded(self) -> tuple["Predictor", BackboneRecord]:
        """The weights, which commands leave unread until their data has been checked."""
        from megatron_ptune.inference.loading.model_loading import load_predictor

        return load_predictor(self._plan)

    def _together(self) -> AbstractContextManager[object]:
        return watchdog().watching(self._plan.placement.timeout_seconds)

    @cached_property
    def _embedding_reader(self) -> "EmbeddingReader":
        from megatron_ptune.inference.predict.embeds import EmbeddingReader

        return EmbeddingReader(self._plan.backbone, self._plan.prompts)

    @api_lock()
    def _router(
        self, tasks: Mapping[str, TaskSpec], task: str | None, options: Mapping[str, Any]
    ) -> RequestRouter:
        plan, options = self._plan, plain_copy(options)
        router = RequestRouter(tasks, plan.plain, plan.backbone, plan.tokenizer, options, task)
        for sentence in router.options_without_effect():
            logger.warning(sentence)
        return router

    @contextmanager
    def _sources(self, data: Data, task: str | None) -> Iterator[list[FileSource]]:
        """Yields each file's source. Enter it before the lock: rows may be the caller's code."""
        plan = self._plan
        with ExitStack() as stack:
            if not isinstance(data, str | os.PathLike):
                data = spooled("data", data, Path(stack.enter_context(TemporaryDirectory())))
            patterns = check.as_paths("data", data)
            if not patterns:
                raise UserError("data is empty. Give files or rows.")
            paths = [path for pattern in patterns for path in FileSource(pattern).paths()]
            yield [
                FileSource(path, task, plan.audio_shards, plan.columns, plan.encoding)
                for path in paths
            ]
