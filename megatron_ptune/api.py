"""`load`, and the object that it returns."""

import io
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_ptune.backbones.kernel_choice import dtype_of, settle_runtime
from megatron_ptune.backbones.weight_loading import load_stage
from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.yaml_io import backbone_override, check_settings
from megatron_ptune.data import answers
from megatron_ptune.data.dataset import load_examples, load_split
from megatron_ptune.data.encoders import row_encoders
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.framing import settle_row_format
from megatron_ptune.data.records import SPEECH, BadRowError, Problems, Record, task_of
from megatron_ptune.evaluation.scoring import full_report, score_examples
from megatron_ptune.inference.embeds import WordVectors
from megatron_ptune.inference.prediction_files import (
    PredictionJob,
    added_fields,
    check_output,
    json_line,
    text_line,
)
from megatron_ptune.inference.predictor import Predictor
from megatron_ptune.inference.requests import Generation, Request, RequestMaker
from megatron_ptune.interop.obstacles import INPUTS_ONLY
from megatron_ptune.kernels.linear import PackedMatrix, works
from megatron_ptune.parallel.layout import launched_ranks, micro_batch_size
from megatron_ptune.parallel.slurm import adopt_slurm_rank
from megatron_ptune.parallel.world import choose_device, join_world
from megatron_ptune.planning.model_plan import Source, open_bare, open_tuned
from megatron_ptune.specs.prompt import PROJECTOR, check_fits
from megatron_ptune.storage.matching import check_backbone, record_backbone
from megatron_ptune.tokenization.choice import load_tokenizer
from megatron_ptune.utils.atomic import atomic_write
from megatron_ptune.utils.errors import UserError, suggest
from megatron_ptune.utils.progress_bar import RowProgress

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Input = str | Mapping[str, Any]


def load(
    archive: PathLike | None = None,
    overrides: Sequence[str] = (),
    *,
    backbone: PathLike | None = None,
) -> "TunedModel":
    """Load an archive, a finished run's folder or a checkpoint; with none, a bare `backbone`.

    `overrides` are `key=value` strings, such as the layout. Under torchrun, every rank makes the
    same calls and gets the same results.
    """
    adopt_slurm_rank()
    overrides = [*overrides, *backbone_override(backbone)]
    source = open_bare(overrides) if archive is None else open_tuned(archive, overrides)
    if launched_ranks() is None and source.backbone.layout.world_size > 1:
        raise UserError("load() cannot start ranks. Run your script with torchrun.")
    model = TunedModel(source)
    _ = model.answerer
    return model


def prompt_embeds(
    archive: PathLike,
    inputs: Input | Iterable[Input],
    *,
    task: str | None = None,
    backbone: PathLike | None = None,
) -> Any:
    """As `TunedModel.prompt_embeds`, without loading more of the backbone than its word vectors."""
    return TunedModel(open_tuned(archive, backbone_override(backbone))).prompt_embeds(
        inputs, task=task
    )


class TunedModel:
    """A frozen backbone with its tasks' prompts. `**options` are the keys of `model.inference`."""

    def __init__(self, source: Source) -> None:
        self._source, self._model = source, source.config.model
        backbone = source.backbone
        self._tokenizer = source.tokenizer or load_tokenizer(
            self._model.tokenizer, backbone.pretrained
        )
        settle_row_format(self._model, backbone.pretrained, backbone.architecture, self._tokenizer)
        self._encoders = row_encoders(
            self._model, self._tokenizer, backbone.architecture, source.depths
        )
        if any(task.choices == "auto" for task in self._model.task_templates):
            answers.settle_choices(self._model, load_split(self._model, "train_ds", self._encoders))

    @property
    def tasks(self) -> list[str]:
        return list(self._encoders)

    @cached_property
    def answerer(self) -> Predictor:
        """Internal. Loads the weights, which commands leave until the data has been checked."""
        source, config = self._source, self._source.config
        device = choose_device(config.trainer.accelerator)
        world = join_world(source.backbone.layout, device, config.trainer.timeout)
        if config.model.matmul == "auto" and works(PackedMatrix, device, dtype_of(config, device)):
            # Decoding's products have few rows, where packing wins, and no second copy is needed.
            config.model.matmul = "onednn-packed"
        runtime = settle_runtime(config, source.backbone.architecture, world)
        stage, fingerprint = load_stage(
            source.backbone.pretrained,
            source.backbone.architecture,
            source.backbone.stages[world.pipeline.rank],
            runtime,
        )
        if source.tuned_on is not None:
            loaded = record_backbone(
                source.backbone.folder, source.backbone.architecture, fingerprint
            )
            check_backbone(source.tuned_on, loaded, insist=config.model.allow_other_backbone)
        for task, prompt in source.prompts.items():
            check_fits(task, prompt, source.backbone.architecture)
        return Predictor(config.model, stage, self._tokenizer, source.prompts)

    def generate(
        self,
        inputs: Input | Iterable[Input],
        *,
        task: str | None = None,
        plain: bool = False,
        **options: Any,
    ) -> list[Generation]:
        """One result for each input, in order.

        An input is a row of fields, or the text of a task's only field. With `plain`, or on a bare
        backbone, it is a whole prompt, or a row of `prompt` and (for T5) `decoder_prompt`.
        """
        settings, maker = self._prepare(options, task)
        if plain and task is not None:
            raise UserError("A plain prompt has no task. Give one or the other.")
        requests = self._requests(inputs, task, plain, maker)
        return [result for _, result in self.answerer.answer(requests, lambda r: r, settings)]

    def prompt_embeds(self, inputs: Input | Iterable[Input], *, task: str | None = None) -> Any:
        """An input's float32 tensor [tokens, hidden], virtual tokens included; for several, a list.

        It is what vLLM takes as `prompt_embeds` and transformers as `inputs_embeds`.
        """
        source, vectors = self._source, []
        for request in self._requests(inputs, task, False, self._prepare({}, task)[1]):
            if source.depths.get(request.task or "", "input") != "input":
                raise UserError(f"prompt_embeds cannot give {request.task!r}: {INPUTS_ONLY}.")
            if request.question.recordings:
                raise UserError(f"{request.origin}: prompt_embeds takes text, not speech.")
            prompt = source.prompts.get(request.task or "", {})
            vectors.append(self._word_vectors.embed(request.question, prompt))
        return vectors[0] if isinstance(inputs, str | Mapping) else vectors

    @cached_property
    def _word_vectors(self) -> WordVectors:
        for task, prompt in self._source.prompts.items():
            check_fits(task, prompt, self._source.backbone.architecture)
        return WordVectors(self._source.backbone)

    def predict(
        self,
        data: PathLike | Sequence[PathLike],
        output: PathLike,
        *,
        task: str | None = None,
        **options: Any,
    ) -> int:
        """Write a line for each row of `data`, as JSON if `output` ends in .jsonl. Counts them."""
        settings, maker = self._prepare(options, task)
        files, output = _paths(data), Path(output).expanduser()
        check_output(output, [*files, *filter(None, [self._source.path])])
        job = PredictionJob(files, self.tasks, task, maker, self._model.data.test_audio_path)
        is_json = output.suffix.lower() == ".jsonl"
        if settings.compute_logprob and not is_json:
            logger.warning("compute_logprob has no effect unless the output ends in .jsonl.")
        rows = job.check(added_fields(settings) if is_json else ())
        line = json_line if is_json else text_line
        world = self.answerer.world
        writing = atomic_write(output.resolve()) if world.is_leader else nullcontext(io.BytesIO())
        with writing as file, RowProgress(rows) as progress:
            records = job.records(problems := Problems(), quietly=True)
            for record, result in self.answerer.answer(records, job.request_for, settings):
                if world.is_leader:
                    file.write(line(record, result))
                progress.advance(1)
            problems.raise_if_any()
        return world.everyone.broadcast_object(rows)  # no rank returns before the file is there

    def evaluate(
        self, data: PathLike | Sequence[PathLike], *, task: str | None = None, **options: Any
    ) -> dict[str, Any]:
        """`rows`, `loss` and every metric; and the same under `tasks` and under `files`."""
        if not self.tasks:
            raise UserError("A bare backbone has no task to evaluate. Load an archive.")
        self._check_task(task)
        sources = [
            FileSource(path, task, self._model.data.test_audio_path) for path in _paths(data)
        ]
        examples = load_examples(sources, self._encoders, self._model.data, self.tasks)
        for name in (x for x in self.tasks if PROJECTOR not in self._source.prompts.get(x, {})):
            if examples.of(name).total("frames"):
                raise UserError(f"{name!r} has rows with speech, but has not been tuned on any.")
        model = self._model.model_copy(deep=True)
        answers.settle_lengths(model, examples)
        settings, maker = self._prepare(options, task, model)
        maker.check(examples)
        layout = self._source.backbone.layout
        size = settings.max_batch_size * layout.data
        answerer = self.answerer
        with RowProgress(len(examples), passes=2) as progress:
            scored = score_examples(
                answerer,
                examples,
                maker,
                settings,
                batch_sizes=(size, micro_batch_size(layout, size, examples.mean_length())),
                generated_tasks=self.tasks,
                after_batch=progress.advance,
            )
        return full_report(scored, model.task_templates)

    def _prepare(
        self, options: dict[str, Any], task: str | None, model: ModelConfig | None = None
    ) -> tuple[InferenceConfig, RequestMaker]:
        self._check_task(task)
        source, model = self._source, model or self._model
        settings = check_settings(
            InferenceConfig, model.inference.model_dump() | options, "options"
        )
        for sentence in settings.without_effect():
            logger.warning(sentence)
        read = {"max_batch_size", "add_BOS"}
        unread = settings.changed(*(key for key in InferenceConfig.model_fields if key not in read))
        if unread and not source.backbone.architecture.generates:
            logger.warning(
                f"These have no effect, since nothing is generated: {', '.join(unread)}."
            )
        if source.prompts and settings.add_BOS not in (None, model.data.add_bos):
            logger.warning(
                f"add_BOS is {settings.add_BOS}, but the prompts were tuned the other way."
            )
        if settings.add_BOS is not None and any(task.is_chat for task in model.task_templates):
            logger.warning("add_BOS has no effect on a chat's own special tokens.")
        return settings, RequestMaker(
            model, settings, source.backbone, self._tokenizer, source.depths
        )

    def _check_task(self, task: str | None) -> None:
        if task is not None and task not in self.tasks:
            hint = suggest(task, self.tasks) if self.tasks else "A bare backbone has none."
            raise UserError(f"There is no task {task!r}. {hint}")

    def _requests(
        self, inputs: Input | Iterable[Input], task: str | None, plain: bool, maker: RequestMaker
    ) -> list[Request]:
        problems, requests = Problems(), []
        each = [inputs] if isinstance(inputs, str | Mapping) else inputs
        for number, given in enumerate(each, 1):
            origin = f"input {number}"
            try:
                requests.append(self._request(origin, given, task, plain, maker))
            except BadRowError as problem:
                problems.add(origin, problem)
        problems.raise_if_any()
        return requests

    def _request(
        self, origin: str, given: Input, task: str | None, plain: bool, maker: RequestMaker
    ) -> Request:
        if not isinstance(given, str | Mapping):
            raise BadRowError(f"is a {type(given).__name__}. Give text, or a row of fields.")
        if plain or not self.tasks:
            return maker.plain(
                Record(origin, {"prompt": given} if isinstance(given, str) else given)
            )
        task = task_of(Record(origin, {} if isinstance(given, str) else given), self.tasks, task)
        if isinstance(given, str):
            fields = self._encoders[task].input_fields
            if len(fields) != 1:
                raise BadRowError(f"is text, but {task!r} takes a row with: {', '.join(fields)}.")
            hears = PROJECTOR in self._source.prompts.get(task, {})
            is_speech = hears and given.lower().endswith((".wav", ".flac"))
            given = {fields[0]: given, f"{fields[0]}_type": SPEECH if is_speech else None}
        return maker.for_task(Record(origin, given), task)


def _paths(data: PathLike | Sequence[PathLike]) -> list[str]:
    paths = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not paths:
        raise UserError("No data file was given.")
    return [file for path in paths for file in FileSource(os.fspath(path)).paths()]
