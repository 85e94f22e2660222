"""A retrieval task embeds as its backbone's folder says, unless it names a pooling of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.pooling_modes import pooling_modes
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template import parse_setting
from megatron_ptune.config.specs.template_syntax import Text
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.pretrained.sentence_encoder import (
    SentenceEncoder,
    read_sentence_encoder,
    unsupported,
)
from megatron_ptune.utils.errors import UserError

_KEYS = ("pooling", "dense", "query_prompt", "document_prompt")


def with_sentence_encoder(
    model: ModelConfig,
    backbone: Backbone,
    tokenizer: Tokenizer,
    restored: Mapping[str, TaskSpec],
    resumed: Mapping[str, TaskSpec],
) -> ModelConfig:
    """Returns the model with its retrieval tasks completed. A stored one keeps what it did.

    `restored` has the tasks of the archive that it starts from, and `resumed` of its checkpoint.
    """
    templates, from_folder = [], []
    for task in model.task_templates:
        if task.objective != "retrieval" or backbone.architecture.generates:
            templates.append(task)
            continue
        if stored := _stored(task, resumed, restored):
            task = _as_stored(task, stored, may_change=task.taskname in model.new_tasks)
        elif task.options["pooling"] is None and (found := read_sentence_encoder(backbone.folder)):
            task = as_the_folder_says(task, found, backbone, tokenizer)
            from_folder.append((task, found))
        if task.options["dense"]:
            _check_dense(task, backbone)
        templates.append(task)
    model = model.with_values({"task_templates": tuple(templates)})
    if model.data.max_seq_length is not None or not _all_retrieve(model.new_templates):
        return model
    if resumed:
        length = next(iter(resumed.values())).row_format.max_seq_length
    elif from_folder:
        virtual = max(sum(task.virtual_token_splits) for task, _ in from_folder) * model.has_prompt
        length = longest_row(from_folder[0][1], backbone, virtual)
    else:
        return model
    return model.with_values({"data.max_seq_length": length})


def as_the_folder_says(
    task: TaskConfig, encoder: SentenceEncoder, backbone: Backbone, tokenizer: Tokenizer
) -> TaskConfig:
    """Returns the task with the encoder's values for the options that it leaves open."""
    values: dict[str, Any] = {"pooling": "+".join(encoder.pooling), "dense": bool(encoder.dense)}
    # A template with words of its own, such as `query: `, has its prompt already.
    if not _has_words(task.prompt_template):
        values["query_prompt"] = encoder.query_prompt or None
    if not _has_words(task.options["document_template"]):
        values["document_prompt"] = encoder.document_prompt or None
    task = task.with_values({key: x for key, x in values.items() if task.options[key] is None})
    if not encoder.pools_prompt and any(
        task.options[x] for x in ("query_prompt", "document_prompt")
    ):
        raise unsupported(backbone.folder, "its Pooling has include_prompt false")
    if encoder.lowers_case and tokenizer.encode("A") != tokenizer.encode("a"):
        raise unsupported(backbone.folder, "it has do_lower_case for a tokenizer that keeps case")
    return task


def longest_row(encoder: SentenceEncoder, backbone: Backbone, virtual_tokens: int = 0) -> int:
    """Returns the `max_seq_length` that leaves a text as many tokens as the folder does."""
    positions = backbone.architecture.max_positions
    return min(positions, (encoder.max_seq_length or positions) + virtual_tokens)


def _stored(
    task: TaskConfig, resumed: Mapping[str, TaskSpec], restored: Mapping[str, TaskSpec]
) -> TaskSpec | None:
    for tasks, name in (
        (resumed, task.taskname),
        (restored, task.init_from_task or task.taskname),
    ):
        if spec := tasks.get(name):
            return spec if spec.objective == task.objective else None
    return None


def _as_stored(task: TaskConfig, stored: TaskSpec, *, may_change: bool) -> TaskConfig:
    for key in _KEYS:
        given, kept = task.options[key], stored.options[key]
        shown = kept or ("mean" if key == "pooling" else kept)
        if given is not None and (given or None) != (shown or None) and not may_change:
            raise UserError(
                f"The existing task {task.taskname!r} was tuned with {key} {shown!r}. Leave the "
                "key out, or put the task in model.new_tasks to tune it again."
            )
    left_open = [key for key in (*_KEYS, "normalize") if task.options[key] is None]
    return task.with_values({key: stored.options[key] for key in left_open})


def _check_dense(task: TaskConfig, backbone: Backbone) -> None:
    encoder = read_sentence_encoder(backbone.folder)
    if encoder is None or not encoder.dense:
        raise UserError(
            f"dense of {task.taskname!r}: the backbone has no Dense module. Leave it out."
        )
    if tuple(pooling_modes(task.options["pooling"])) != encoder.pooling:
        raise UserError(
            f"dense of {task.taskname!r}: the backbone's Dense module follows the pooling "
            f"{'+'.join(encoder.pooling)}. Use that, or set dense: false."
        )


def _all_retrieve(tasks: Sequence[TaskConfig]) -> bool:
    return all(task.objective == "retrieval" for task in tasks)


def _has_words(template: str | None) -> bool:
    parts = parse_setting("prompt_template", template or "")
    return any(isinstance(part, Text) and part.text.strip() for part in parts)
