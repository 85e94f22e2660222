"""From a job to a run's plan. Each step reads the config and earlier specs, and returns specs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.execution import KernelRequest, Placement
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.tokenization.loading import load_tokenizer
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.formats.converters.nemo import check_not_interpolated
from megatron_ptune.formats.storage.archive import Archive
from megatron_ptune.formats.storage.checkpoint import Checkpoint
from megatron_ptune.inference.engine.grammars import grammar_for
from megatron_ptune.inference.evaluation.custom_metric import sees_rows
from megatron_ptune.inference.feedback.rewards import Rewards, reads_rows
from megatron_ptune.inference.loading.weight_choice import notice_other_format, with_tuned_format
from megatron_ptune.inference.teacher.document import Document
from megatron_ptune.model.backbone import Backbone, open_backbone
from megatron_ptune.model.placement.placement import (
    check_implemented,
    kernel_request,
    place_backbone,
)
from megatron_ptune.tasks.checks.rows import check_labels_differ, check_spelling, warn_of_slips
from megatron_ptune.tasks.checks.window import with_prompt_in_view
from megatron_ptune.tasks.objective import OBJECTIVES, mean_row_length, row_encoder_for
from megatron_ptune.tasks.resolve.sentences import with_sentence_encoders
from megatron_ptune.tasks.resolve.specs import prompt_depth, resolve_task, resolve_task_defaults
from megatron_ptune.tasks.resolve.splits import Splits, load_splits, tasks_to_write_rows_for
from megatron_ptune.training.plan.archive_size import check_archive_size
from megatron_ptune.training.plan.hyperparameters import (
    plan_hyperparameters,
    split_encoder_widths,
    warn_of_shallow_default,
)
from megatron_ptune.training.plan.ineffective import settings_without_effect
from megatron_ptune.training.plan.job import Job
from megatron_ptune.training.plan.loop_planning import (
    balanced_placement,
    batch_sizes,
    loop_spec,
    loss_scale_spec,
    output_spec,
    plan_sampler,
    recompute_spec,
)
from megatron_ptune.training.plan.open_settings import OpenSettings
from megatron_ptune.training.plan.prompt_planning import plan_prompts
from megatron_ptune.training.plan.restore import restored_defaults, stored_hold_outs
from megatron_ptune.training.plan.resume import check_plan_resumes, digest_inputs
from megatron_ptune.training.plan.run_checks import (
    check_metrics,
    check_monitors,
    check_nemo_path,
    check_scorable,
    without_ragged_batch,
)
from megatron_ptune.training.plan.run_plan import RunData, RunPlan
from megatron_ptune.training.plan.run_record import plan_record
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.user_functions import load_function

logger = get_logger(__name__)


def open_job(job: Job, ranks: int | None = None) -> tuple[Backbone, Placement]:
    """Returns the backbone, and its place on that many `ranks`; by default on those it has now."""
    model, trainer = job.config.model, job.config.trainer
    widths = partial(split_encoder_widths, model)
    return place_backbone(model, trainer, trainer.num_nodes, ranks, widths)


def plan_run(
    job: Job,
    backbone: Backbone,
    placement: Placement,
    resumed: Checkpoint | None = None,
    written_rows: Mapping[str, str] | None = None,
) -> RunPlan:
    """Returns the plan, or raises any error that can be raised before the weights are loaded.

    `written_rows` has a file of training rows for each task that `plan_documents` names.
    """
    config, model, restored = job.config, job.config.model, job.restored
    for sentence in settings_without_effect(job, backbone.architecture):
        logger.warning(sentence)
    if resumed is None:
        warn_of_shallow_default(model, backbone.architecture)
    open_settings = OpenSettings(config, resumed)
    revision, split_seed = open_settings.revision(), open_settings.split_seed()
    if resumed is not None and revision not in (None, backbone.folder.revision):
        backbone = open_backbone(model.language_model_path, revision)
    architecture, layout = backbone.architecture, placement.layout
    output = output_spec(config)
    kernels = replace(plan_kernels(job, resumed), recompute=recompute_spec(model))
    check_implemented(kernels, architecture)
    if restored is not None:
        notice_other_format(job.tasks_taken_over, kernels.weight_format)

    tokenizer = _tokenizer(model, backbone, restored, resumed)
    tasks = _known_tasks(job, open_settings, backbone, tokenizer)
    encoders = {name: row_encoder_for(x, tokenizer, architecture) for name, x in tasks.items()}
    custom = job.metric
    if custom is None and model.metric_function:
        custom = load_function(model.metric_function, "model.metric_function")
    parents = stored_hold_outs(restored) if restored and model.data.keep_held_out else {}
    keep_fields = sees_rows(custom) or reads_rows(tasks[name] for name in model.new_tasks)
    splits = load_splits(
        model,
        job.new_tasks,
        encoders,
        split_seed,
        written_rows or {},
        parents,
        keep_fields=keep_fields,
    )
    training, scored = splits.training, splits.validation + splits.test
    if not (model.trains or scored):
        raise UserError("no-prompts only scores the backbone. Give it model.data.validation_ds.")

    for request in job.new_tasks:
        name, is_open = request.name, request.is_visibility_open
        rows = (training + scored).of(name)
        task = with_prompt_in_view(
            tasks[name], rows, architecture, is_open=is_open, resumes=resumed is not None
        )
        OBJECTIVES[task.objective].check_rows(task, rows, tokenizer, architecture)
        tasks[name] = task
    external_encoder = job.external_encoder
    prompts = plan_prompts(
        job, open_settings, architecture, layout, tasks, splits, tokenizer, external_encoder
    )
    hyperparameters = plan_hyperparameters(model, architecture, prompts, open_settings)
    check_nemo_path(model, architecture, prompts, job.existing_tasks)
    if output.nemo_path is not None:
        check_not_interpolated({"language_model_path": backbone.folder.lasting_name})
    _check_rows(job, prompts.tasks, splits, tokenizer, resumes=resumed is not None)
    # Or a bad grammar would fail the first validation.
    grammar_for(tasks[model.new_tasks[0]].decoding, "", tokenizer)
    check_scorable(prompts.tasks.values(), scored, tokenizer, architecture)

    mean_length = mean_row_length(prompts.tasks.values(), training or scored)
    batch, validation_batch = batch_sizes(model, layout, mean_length)
    validation = without_ragged_batch(model, splits.validation, validation_batch.global_size)
    check_metrics(prompts.tasks.values(), resumes=resumed is not None)
    check_monitors(config.exp_manager, prompts.tasks.values(), validation, has_custom=bool(custom))
    data = RunData(
        training=training,
        validation=validation,
        test=splits.test,
        split_seed=split_seed,
        hold_outs=splits.hold_outs,
        scored_files=splits.scored_files,
        sampler=plan_sampler(config, open_settings, architecture, splits),
    )
    loop = loop_spec(config, open_settings, batch, data.sampler, hyperparameters.optimizer)
    has_speech = bool(prompts.external_widths)
    speech_encoder = external_encoder.lasting_name if has_speech else model.speech_encoder
    plan = RunPlan(
        backbone=backbone,
        placement=balanced_placement(placement, model, architecture, prompts, training),
        kernels=kernels,
        tokenizer=tokenizer,
        tokenizer_source=_tokenizer_source(model, restored),
        external_encoder=external_encoder,
        speech_encoder=speech_encoder,
        cache_folder=job.cache_folder,
        restored_backbone=None if restored is None else restored.backbone,
        allow_other_backbone=model.allow_other_backbone,
        existing_tasks=job.existing_tasks,
        existing_names=model.existing_tasks,
        data=data,
        prompts=prompts,
        hyperparameters=hyperparameters,
        loop=loop,
        loss_scale=loss_scale_spec(model),
        validation_batch=validation_batch,
        metric_function=custom,
        rewards=Rewards(prompts.tasks.values()),
        output=output,
        record=plan_record(
            job,
            revision=revision,
            weights=kernels.weight_format,
            speech_encoder=speech_encoder,
            data=data,
            prompts=prompts,
            hyperparameters=hyperparameters,
            loop=loop,
            validation_batch=validation_batch,
        ),
        digests=digest_inputs(training, validation, restored),
        chosen=sorted(open_settings.chosen),
    )
    check_archive_size(plan)
    if resumed is not None:
        check_plan_resumes(resumed, plan)
    return plan


def plan_kernels(job: Job, resumed: Checkpoint | None) -> KernelRequest:
    """Returns the kernels that are asked for, on the weights that stored tasks were tuned on."""
    model = job.config.model
    if job.restored is not None:
        tasks = job.tasks_taken_over
        if resumed is not None:
            tasks = list(resumed.archive.tasks.values())
        model = with_tuned_format(model, tasks, model.model_fields_set)
    return kernel_request(model, job.config.trainer)


def plan_documents(
    job: Job, backbone: Backbone, resumed: Checkpoint | None = None
) -> list[Document]:
    """Returns the tasks whose training rows the backbone must write before the run is planned."""
    model, open_settings = job.config.model, OpenSettings(job.config, resumed)
    names = tasks_to_write_rows_for(model, job.new_tasks)
    if not names:
        return []
    tokenizer = _tokenizer(model, backbone, job.restored, None)
    tasks = _known_tasks(job, open_settings, backbone, tokenizer)
    return [Document(tasks[x], tokenizer, backbone, open_settings.split_seed()) for x in names]


def _tokenizer(
    model: ModelConfig, backbone: Backbone, restored: Archive | None, resumed: Checkpoint | None
) -> Tokenizer:
    """Returns a stored tokenizer if there is one, since its files may be read otherwise by now."""
    if restored is not None:
        return Tokenizer(restored.tokenizer)
    if resumed is not None:
        earlier = resumed.archive
        is_same_choice = earlier.tokenizer_source == _tokenizer_source(model, None)
        if is_same_choice and earlier.backbone.config == backbone.folder.settings("config.json"):
            return Tokenizer(earlier.tokenizer)
    return load_tokenizer(model.tokenizer, backbone.pretrained)


def _tokenizer_source(model: ModelConfig, restored: Archive | None) -> Mapping[str, str]:
    if restored is not None:
        return restored.tokenizer_source
    return model.tokenizer.model_dump(exclude_none=True)


def _known_tasks(
    job: Job, open_settings: OpenSettings, backbone: Backbone, tokenizer: Tokenizer
) -> dict[str, TaskSpec]:
    """Returns every task that a row may name. An existing one has its stored spec."""
    model, restored = job.config.model, job.restored
    starts = {name: task.spec for name, task in job.starts.items()}
    requests, defaults = with_sentence_encoders(
        model,
        job.requests.values(),
        resolve_task_defaults(model, model.data, backbone, tokenizer),
        backbone,
        tokenizer,
        starts | open_settings.earlier_tasks,
    )
    if restored is not None:
        defaults = restored_defaults(model, restored, list(starts.values()), defaults)
    defaults, depth = open_settings.task_defaults(defaults), prompt_depth(model)
    tasks = {}
    for request in map(open_settings.request, requests):
        spec = resolve_task(request, defaults, depth, backbone, tokenizer, model.tokenizer)
        tasks[request.name] = replace(spec, has_adapter=model.lora is not None)
    return tasks | {name: task.spec for name, task in job.existing_tasks.items()}


def _check_rows(
    job: Job,
    tasks: Mapping[str, TaskSpec],
    splits: Splits,
    tokenizer: Tokenizer,
    *,
    resumes: bool,
) -> None:
    """Refuse slips in the rows, unless the run has begun and has been learning them all along."""
    model = job.config.model
    for request in job.new_tasks:
        task = tasks[request.name]
        rows = (splits.training + splits.validation + splits.test).of(task.name)
        warn_of_slips(task, rows)
        may_refuse = model.trains and not resumes
        check_labels_differ(task, rows, lists_choices=bool(request.choices), may_refuse=may_refuse)
        check_spelling(task, rows, tokenizer, allow=model.data.allow_unknown_answers or resumes)
