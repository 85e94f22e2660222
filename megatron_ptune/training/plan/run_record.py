"""The resolved config, for `config.yaml` and to store with a run. It is output, and never read."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from megatron_ptune.config.specs.hyperparameters import BatchSizes
from megatron_ptune.config.specs.scales import HyperparameterPlan
from megatron_ptune.config.specs.weight_format import WeightFormat
from megatron_ptune.formats.storage.archive import StoredTask
from megatron_ptune.formats.storage.stored_schema import TuningRecord
from megatron_ptune.tasks.resolve.from_answers import automatic_init
from megatron_ptune.tasks.resolve.splits import SPLIT_NAMES
from megatron_ptune.training.plan.job import Job
from megatron_ptune.training.plan.run_plan import LoopSpec, PromptPlan, RecordPlan, RunData
from megatron_ptune.utils.nested import overlaid

_INIT_METHODS = "model.prompt_tuning.new_prompt_init_methods"
_INIT_TEXTS = "model.prompt_tuning.new_prompt_init_text"


def plan_record(
    job: Job,
    *,
    revision: str | None,
    weights: WeightFormat,
    speech_encoder: str,
    data: RunData,
    prompts: PromptPlan,
    hyperparameters: HyperparameterPlan,
    loop: LoopSpec,
    validation_batch: BatchSizes,
) -> RecordPlan:
    """Returns the user's config with every choice that needs no weights, and the tasks' records."""
    model, first = job.config.model, next(iter(prompts.tasks.values()))
    tasks = {}
    for task in job.new_tasks:
        inputs = _with_copies({str(split): x for split, x in task.files.items()}, job.copies)
        inputs["init_from_task"] = task.init_from_task
        inputs["hold_outs"] = data.hold_outs.get(task.name, ())
        inputs["scored_files"] = data.scored_files.get(task.name, ())
        tuning = TuningRecord(method=prompts.method, step=0, **asdict(weights), **inputs)
        tasks[task.name] = StoredTask(prompts.tasks[task.name], tuning)
    is_single = data.sampler.group_size == 1
    values: dict[str, Any] = {
        "model.language_model_revision": revision,
        "model.speech_encoder": speech_encoder,
        "model.split_seed": data.split_seed,
        "model.task_templates": _templates(job, tasks),
        "model.data": _with_copies(dict(model.data), job.copies) | first.row_format.settings(),
        "model.data.group_size": model.data.group_size if is_single else data.sampler.group_size,
        "model.decoder_seq_length": first.decoder_seq_length,
        "model.inference": first.decoding,
        _INIT_METHODS: prompts.init_methods,
        _INIT_TEXTS: prompts.init_texts,
        "model.micro_batch_size": loop.batch.micro_size,
        "model.validation_global_batch_size": validation_batch.global_size,
        "model.validation_micro_batch_size": validation_batch.micro_size,
        "model.optim.name": hyperparameters.optimizer,
        "model.optim.momentum": hyperparameters.momentum,
        "model.optim.per_task": hyperparameters.per_task,
        "model.optim.sched.warmup_steps": loop.schedule.warmup_steps,
        "trainer.max_epochs": data.sampler.max_epochs,
    }
    if prompts.encoder is not None:
        values["model.p_tuning.encoder_hidden"] = prompts.encoder.hidden_size
    if weights != WeightFormat.of(model):
        values |= {f"model.{key}": value for key, value in asdict(weights).items()}
    config = overlaid(job.config.model_dump(mode="json"), to_jsonable_python(values))
    return RecordPlan(config=config, public_starts=_public_starts(prompts, data), tasks=tasks)


def _templates(job: Job, new_tasks: Mapping[str, StoredTask]) -> list[dict[str, Any]]:
    templates = {task.taskname: task.model_dump() for task in job.config.model.task_templates}
    for name, stored in job.existing_tasks.items():
        templates[name] = stored.settings() | {"init_from_task": None}
    for name, task in new_tasks.items():
        # Those that were found in the rows would not suit another template.
        templates[name] = task.settings() | {"main_fields": job.requests[name].main_fields}
    return [_with_copies(settings, job.copies) for settings in templates.values()]


def _with_copies(section: dict[str, Any], copies: Mapping[Path, Path]) -> dict[str, Any]:
    """Returns a section that names the run's own copies of data files in their sources' place."""
    return section | {
        split: [str(copies.get(Path(file).absolute(), file)) for file in section[split]]
        for split in SPLIT_NAMES
    }


def _public_starts(prompts: PromptPlan, data: RunData) -> dict[str, Any]:
    """Returns the starts, with `auto` for each text that was made of rows' answers.

    One that is made of a task's choices stays, since the archive holds those anyway.
    """
    methods, texts = list(prompts.init_methods), list(prompts.init_texts)
    for number, (name, init) in enumerate(prompts.inits.items()):
        task = prompts.tasks[name]
        is_free_text = init.method == "text" and not task.choices
        if is_free_text and init == automatic_init(task, data.training.of(name)):
            methods[number], texts[number] = "auto", None
    return {_INIT_METHODS: methods, _INIT_TEXTS: texts}
