"""What a run trains: each new task's final spec, and where its first values come from."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.external import ExternalEncoder
from megatron_ptune.config.specs.hyperparameters import PromptInit
from megatron_ptune.config.specs.layout import Layout
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.main_fields import check_labelled_files, usual_fields
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.model.methods import array_specs, check_fits, planned_methods
from megatron_ptune.model.methods.method import ArraySpecs, NewTask
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.resolve.from_answers import (
    automatic_init,
    with_answer_length,
    with_choices,
)
from megatron_ptune.tasks.resolve.splits import Splits
from megatron_ptune.training.plan.adapter_planning import check_adapter_start, lora_ranks
from megatron_ptune.training.plan.hyperparameters import plan_encoder
from megatron_ptune.training.plan.job import Job
from megatron_ptune.training.plan.open_settings import OpenSettings
from megatron_ptune.training.plan.restore import encoder_to_continue
from megatron_ptune.training.plan.run_plan import PromptPlan
from megatron_ptune.utils.errors import UserError


def plan_prompts(
    job: Job,
    open_settings: OpenSettings,
    architecture: Architecture,
    layout: Layout,
    known_tasks: Mapping[str, TaskSpec],
    splits: Splits,
    tokenizer: Tokenizer,
    external_encoder: ExternalEncoder,
) -> PromptPlan:
    """Returns the new tasks' final specs, and where each prompt's first values come from."""
    model, restored, stored_starts = job.config.model, job.restored, job.starts
    encoder = plan_encoder(model, architecture, layout)
    stored_encoder = encoder_to_continue(stored_starts, encoder)
    with_attachments = _tasks_with_attachments(model, splits)
    with_answers = splits.training or splits.validation or splits.test
    ranks = lora_ranks(model.lora, architecture)
    tasks, inits = {}, {}
    for request in job.new_tasks:
        name = request.name
        parent = None if restored is None else restored.tasks.get(name)
        before = None if parent is None else open_settings.earlier_tasks.get(name, parent.spec)
        known, length = (before.choices, before.tokens_to_generate or 0) if before else ((), 0)
        rows, is_auto = splits.with_held_out.of(name), request.finds_choices
        task = with_choices(known_tasks[name], rows, auto=is_auto, known=known)
        task = _with_main_fields(task, splits)
        tasks[name] = with_answer_length(task, with_answers.of(name), length)
        if stored := stored_starts.get(name):
            check_fits(stored.spec.name, stored.prompt, architecture)
            check_adapter_start(stored, ranks)
        inits[name] = _init(
            model, open_settings, architecture, request, task, stored, splits.training
        )
        objective, training = OBJECTIVES[task.objective], splits.training.of(name)
        if inits[name].method == objective.init_method and model.trains:
            ids = objective.starting_ids(tasks[name], training, tokenizer, architecture)
            inits[name] = PromptInit(inits[name].method, ids=ids)
        elif inits[name].method == "rows":
            inits[name] = PromptInit("rows", ids=_first_tokens(task, training))
    external_widths = {}
    if with_attachments:  # asking for the width opens the encoder, perhaps on the hub
        external_widths = dict.fromkeys(with_attachments, external_encoder.width)
    methods: tuple[str, ...] = model.prompt_tuning.new_prompt_init_methods
    texts = model.prompt_tuning.new_prompt_init_text
    if model.reads_prompt_tuning:
        methods = tuple(init.method for init in inits.values())
        texts = tuple(init.text for init in inits.values())
    return PromptPlan(
        style=model.virtual_prompt_style,
        encoder_type=model.p_tuning.encoder_type,
        lora=model.lora,
        method=model.method,
        seed=model.seed,
        tasks=tasks,
        inits=inits,
        init_methods=methods,
        init_texts=texts,
        stored_starts=stored_starts,
        external_widths=external_widths,
        arrays={x: _arrays(tasks[x], external_widths.get(x), ranks, architecture) for x in tasks},
        encoder=encoder,
        stored_encoder=stored_encoder,
    )


def _arrays(
    task: TaskSpec, external_width: int | None, ranks: Mapping[str, int], architecture: Architecture
) -> ArraySpecs:
    new = NewTask(
        task, OBJECTIVES[task.objective].has_head, external_width, frozenset(ranks.items())
    )
    return array_specs(planned_methods(new) if task.is_tuned else [], architecture)


def _with_main_fields(task: TaskSpec, splits: Splits) -> TaskSpec:
    """Return the task with the inputs that it depends on, if each of its files has them."""
    if task.main_fields is None and (training := splits.with_held_out.of(task.name)):
        task = replace(task, main_fields=usual_fields(task, training))
    check_labelled_files(task, (splits.training + splits.validation + splits.test).of(task.name))
    return task


def _init(
    model: ModelConfig,
    open_settings: OpenSettings,
    architecture: Architecture,
    request: TaskRequest,
    task: TaskSpec,
    stored: StoredTask | None,
    training: Examples,
) -> PromptInit:
    if not model.reads_prompt_tuning:
        has_vectors = stored is not None and stored.spec.virtual_tokens > 0
        return PromptInit("task" if has_vectors else "random")
    method, text = request.init_method, request.init_text
    if method != "auto":
        return PromptInit(method, text)
    if earlier := open_settings.earlier_init(task.name):
        return earlier
    if (own := OBJECTIVES[task.objective].init_method) != "auto":
        return PromptInit(own)
    init = automatic_init(task, training.of(task.name))
    if init.method == "vocab" and model.is_deep and architecture.kind == "decoder":
        return PromptInit("rows")  # it then starts as an example of the task
    return replace(init, text=init.text or text)


def _first_tokens(task: TaskSpec, training: Examples) -> tuple[int, ...]:
    inputs = (
        row.decoder_ids if row.encoder_ids is None else row.encoder_ids for row in training.rows
    )
    real = (id_ for ids in inputs for id_ in ids.tolist() if id_ >= 0)
    return tuple(islice(real, task.template.virtual_tokens))


def _tasks_with_attachments(model: ModelConfig, splits: Splits) -> list[str]:
    scored, tasks = splits.validation + splits.test, []
    for task in model.new_tasks:
        if model.trains and splits.training.of(task).total("external_tokens"):
            tasks.append(task)
            continue
        spoken = scored.where(scored.is_of(task) & (scored.column("external_tokens") > 0))
        if spoken:
            raise UserError(
                f"{spoken[0].row.origin} has speech, but {task!r} trains on none, so it has no "
                "projector. Give it training rows with speech, and a prompt."
            )
    if model.data.train_audio_path and not tasks:
        raise UserError(
            "model.data.train_audio_path is set, but no training row has speech. Give each "
            'row `"<field>_type": "SPEECH"` for the field that names its recording.'
        )
    return tasks
