"""A training config's tasks without virtual tokens: the baseline that tuning has to beat."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_ptune.config.load_schema import full_override
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.yaml_io import ConfigSource, backbone_override
from megatron_ptune.data.tokenization.loading import load_tokenizer
from megatron_ptune.formats.config_files.reading import read_config
from megatron_ptune.formats.importing import read_any_archive
from megatron_ptune.inference.loading.model_plan import ModelPlan, model_plan
from megatron_ptune.inference.loading.weight_choice import with_tuned_format
from megatron_ptune.model.placement.placement import place_backbone
from megatron_ptune.tasks.checks.tasks import check_backbone_suits
from megatron_ptune.tasks.objective import OBJECTIVES, row_encoder_for
from megatron_ptune.tasks.resolve.from_answers import with_choices
from megatron_ptune.tasks.resolve.requests import complete_requests
from megatron_ptune.tasks.resolve.sentences import with_sentence_encoders
from megatron_ptune.tasks.resolve.specs import resolve_task, resolve_task_defaults
from megatron_ptune.tasks.resolve.splits import load_sources, split_sources
from megatron_ptune.utils.errors import UserError


def open_untuned(source: ConfigSource, overrides: Sequence[str]) -> ModelPlan:
    """Returns the plan of a config's tasks and those of its `restore_path`, with no prompts."""
    config = read_config(source, [full_override(override) for override in overrides])
    model, requests, stored = _untuned_tasks(config.model)
    backbone, placement = place_backbone(model, config.trainer, config.trainer.num_nodes)
    tokenizer = load_tokenizer(model.tokenizer, backbone.pretrained)
    defaults = resolve_task_defaults(model, model.data, backbone, tokenizer)
    requests, defaults = with_sentence_encoders(model, requests, defaults, backbone, tokenizer, {})
    tasks = {}
    for spec in stored:
        check_backbone_suits(spec, backbone)
        tasks[spec.name] = replace(spec.untuned().with_defaults(defaults), tokenizer=None)
    for x in requests:
        tasks[x.name] = resolve_task(x, defaults, None, backbone, tokenizer, model.tokenizer)
    new_tasks = [x for x in requests if x.name in model.new_tasks]
    if any(x.finds_choices for x in new_tasks):
        architecture = backbone.architecture
        encoders = {name: row_encoder_for(x, tokenizer, architecture) for name, x in tasks.items()}
        training = load_sources(model, split_sources(model.data, new_tasks, "train_ds"), encoders)
        for x in new_tasks:
            tasks[x.name] = with_choices(tasks[x.name], training.of(x.name), auto=x.finds_choices)
    config = config.with_values({"model": model})
    return model_plan(config, backbone, placement, tokenizer, tasks.values(), defaults)


def _untuned_tasks(model: ModelConfig) -> tuple[ModelConfig, list[TaskRequest], list[TaskSpec]]:
    """Returns the config, its own tasks to score, and the stored tasks to score beside them."""
    model, stored = _with_restored(model) if model.restore_path is not None else (model, [])
    templates, new_tasks = model.task_templates, model.new_tasks
    # A trained head has no untuned form, which is an error only if there is no other task.
    stored = [task for task in stored if not OBJECTIVES[task.objective].has_head]
    heads = {task.taskname for task in templates if OBJECTIVES[task.objective].has_head}
    if stored or len(heads) < len(templates):
        templates = tuple(task for task in templates if task.taskname not in heads)
        new_tasks = tuple(name for name in new_tasks if name not in heads)
    model = model.with_values({"virtual_prompt_style": "no-prompts", "lora": None})
    model = model.with_values({"task_templates": templates, "new_tasks": new_tasks})
    if templates or new_tasks or model.restore_path is None:
        model, requests = complete_requests(model, list(map(TaskRequest.of, templates)))
        return model, list(requests.values()), stored
    if not stored:
        raise UserError("The archive's tasks have trained heads, and cannot be scored untuned.")
    return model, [], stored


def _with_restored(model: ModelConfig) -> tuple[ModelConfig, list[TaskSpec]]:
    """Returns the config with only its new tasks' templates, and the archive's other tasks."""
    assert model.restore_path is not None
    backbone = model.language_model_path
    archive = read_any_archive(model.restore_path, backbone_override(backbone or None))
    model = with_tuned_format(model, archive.tasks.values(), model.model_fields_set)
    given = [task.taskname for task in model.task_templates]
    new = model.new_tasks or [name for name in given if name not in archive.tasks]
    stored = {n: x.spec for n, x in archive.tasks.items() if not (n in new and n in given)}
    values = {
        "language_model_path": backbone or archive.backbone.name,
        "task_templates": tuple(task for task in model.task_templates if task.taskname in new),
        "new_tasks": tuple(name for name in new if name not in stored),
    }
    return model.with_values(values), list(stored.values())
