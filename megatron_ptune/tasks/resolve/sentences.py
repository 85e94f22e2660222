"""A retrieval task embeds as its backbone's folder says, unless it names a pooling of its own."""

from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.pooling_modes import pooling_modes
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import TaskDefaults, TaskSpec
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


def with_sentence_encoders(
    model: ModelConfig,
    tasks: Iterable[TaskRequest],
    defaults: TaskDefaults,
    backbone: Backbone,
    tokenizer: Tokenizer,
    stored: Mapping[str, TaskSpec],
) -> tuple[list[TaskRequest], TaskDefaults]:
    """Returns the tasks with their ways of embedding settled, and the defaults that suit those.

    `stored` has, by a task's name, the one that it resumes or starts from, whose way it keeps.
    """
    settled, from_folder = [], []
    for task in tasks:
        if task.objective == "retrieval" and not backbone.architecture.generates:
            earlier = stored.get(task.name)
            if earlier is not None and earlier.objective == task.objective:
                left_open = [key for key in (*_KEYS, "normalize") if task.options[key] is None]
                task = task.with_options({key: earlier.options[key] for key in left_open})
            elif task.options["pooling"] is None and (x := read_sentence_encoder(backbone.folder)):
                task = as_the_folder_says(task, x, backbone, tokenizer)
                if task.name in model.new_tasks:
                    from_folder.append((task.template.virtual_tokens * model.has_prompt, x))
            if task.options["dense"]:
                _check_dense(task, backbone)
        settled.append(task)
    all_retrieve = all(x.objective == "retrieval" for x in settled if x.name in model.new_tasks)
    if model.data.max_seq_length is not None or not all_retrieve:
        return settled, defaults
    if from_folder:
        virtual, encoder = max(from_folder, key=itemgetter(0))
        return settled, defaults.with_length(longest_row(encoder, backbone, virtual))
    lengths = [task.row_format.max_seq_length for task in stored.values()]
    return settled, defaults.with_length(lengths[0]) if lengths else defaults


def longest_row(encoder: SentenceEncoder, backbone: Backbone, virtual_tokens: int = 0) -> int:
    """Returns the `max_seq_length` that leaves a text as many tokens as the folder does."""
    positions = backbone.architecture.max_positions
    return min(positions, (encoder.max_seq_length or positions) + virtual_tokens)


def check_embeds_as_stored(task: TaskConfig, stored: TaskSpec) -> None:
    """Raise UserError if a config would have an existing task embed in another way."""
    for key in filter(stored.options.__contains__, _KEYS):
        given, kept = task.options[key], stored.options[key]
        shown = kept or ("mean" if key == "pooling" else kept)
        if given is not None and (given or None) != (shown or None):
            raise UserError(
                f"The existing task {task.taskname!r} was tuned with {key} {shown!r}. Leave the "
                "key out, or put the task in model.new_tasks to tune it again."
            )


def as_the_folder_says(
    task: TaskRequest, encoder: SentenceEncoder, backbone: Backbone, tokenizer: Tokenizer
) -> TaskRequest:
    """Returns the task with the encoder's values for the options that it leaves open."""
    values: dict[str, Any] = {"pooling": "+".join(encoder.pooling), "dense": bool(encoder.dense)}
    # A template with words of its own, such as `query: `, has its prompt already.
    if not _has_words(task.template.prompt_template):
        values["query_prompt"] = encoder.query_prompt or None
    if not _has_words(task.options["document_template"]):
        values["document_prompt"] = encoder.document_prompt or None
    task = task.with_options({key: x for key, x in values.items() if task.options[key] is None})
    if not encoder.pools_prompt and any(
        task.options[x] for x in ("query_prompt", "document_prompt")
    ):
        raise unsupported(backbone.folder, "its Pooling has include_prompt false")
    if encoder.lowers_case and tokenizer.encode("A") != tokenizer.encode("a"):
        raise unsupported(backbone.folder, "it has do_lower_case for a tokenizer that keeps case")
    return task


def _check_dense(task: TaskRequest, backbone: Backbone) -> None:
    encoder = read_sentence_encoder(backbone.folder)
    if encoder is None or not encoder.dense:
        raise UserError(f"dense of {task.name!r}: the backbone has no Dense module. Leave it out.")
    if tuple(pooling_modes(task.options["pooling"])) != encoder.pooling:
        raise UserError(
            f"dense of {task.name!r}: the backbone's Dense module follows the pooling "
            f"{'+'.join(encoder.pooling)}. Use that, or set dense: false."
        )


def _has_words(template: str | None) -> bool:
    parts = parse_setting("prompt_template", template or "")
    return any(isinstance(part, Text) and part.text.strip() for part in parts)
