"""From a task's settings to its spec, given the backbone and the tokenizer."""

from dataclasses import replace

from megatron_ptune.config.data_section import DataConfig, TokenizerConfig
from megatron_ptune.config.model_section import BaseModelConfig
from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.specs.architecture import Architecture, RelativePositions
from megatron_ptune.config.specs.prompt import Depth
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import RowFormat, TaskDefaults, TaskSpec
from megatron_ptune.data.tokenization.loading import tokenizer_folder
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.tasks.checks.tasks import check_backbone_suits
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.resolve.chat import is_resolved, resolve_chat
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


def prompt_depth(model: ModelConfig) -> Depth | None:
    """Return the depth of the prompts that a run trains."""
    if not model.has_prompt:
        return None
    return "layers" if model.is_deep else "input"


def resolve_task_defaults(
    model: BaseModelConfig, data: DataConfig, backbone: Backbone, tokenizer: Tokenizer
) -> TaskDefaults:
    """Return the row format and the decoding that a config gives all its tasks."""
    architecture, special = backbone.architecture, tokenizer.special
    if model.decoder_seq_length is not None and not architecture.has_encoder:
        raise UserError("model.decoder_seq_length is T5's. Use model.inference.tokens_to_generate.")
    sentinel, starts_with_pad = data.add_sentinel_to_input, data.decoder_starts_with_pad
    if architecture.has_encoder:
        if sentinel is None:
            sentinel = backbone.pretrained.ends_input_with_sentinel
        if starts_with_pad is False and special.bos is None:
            logger.warning(
                "The tokenizer has no BOS, so the decoder starts with the backbone's own token."
            )
            starts_with_pad = None
    version = data.tokenization_version
    row_format = RowFormat(
        max_seq_length=_max_seq_length(data.max_seq_length, architecture),
        add_bos=special.starts_with_bos if data.add_bos is None else data.add_bos,
        bos_after_prompt=data.bos_after_prompt,
        add_eos=data.add_eos,
        add_sentinel_to_input=sentinel,
        add_eos_to_decoder_output=data.add_eos_to_decoder_output,
        decoder_starts_with_pad=starts_with_pad,
        split_at_markers=version == 1 if version else backbone.pretrained.splits_at_markers,
    )
    return TaskDefaults(row_format, model.inference, model.decoder_seq_length)


def resolve_task(
    task: TaskRequest,
    defaults: TaskDefaults,
    depth: Depth | None,
    backbone: Backbone,
    tokenizer: Tokenizer,
    tokenizer_choice: TokenizerConfig,
) -> TaskSpec:
    """Return the task's spec. `choices: auto` is left empty, for the training answers to fill."""
    check_backbone_suits(task, backbone)
    template, objective = task.template, OBJECTIVES[task.objective]
    if not (template.virtual_tokens or objective.virtual_tokens):
        length = objective.prompt_length(task, tokenizer, defaults.row_format)
        template = replace(template, virtual_token_splits=(length,))
    if template.is_chat and not is_resolved(template):
        folder = tokenizer_folder(tokenizer_choice, backbone.pretrained)
        template = resolve_chat(task.name, template, folder, tokenizer, objective.prompt_replaces)
    return TaskSpec(
        name=task.name,
        objective=task.objective,
        template=template,
        options=task.options,
        row_format=defaults.row_format,
        depth=depth,
        choices=task.choices,
        main_fields=task.main_fields,
        validation_metric=task.validation_metric,
        decoding=defaults.decoding,
        tokens_to_generate=task.tokens_to_generate,
        decoder_seq_length=defaults.decoder_seq_length,
    )


def _max_seq_length(asked_for: int | None, architecture: Architecture) -> int:
    positions = architecture.max_positions
    if asked_for is None:
        return positions
    if asked_for > positions and not isinstance(architecture.positions, RelativePositions):
        logger.warning(
            f"max_seq_length is lowered to {positions}, the positions that the backbone has."
        )
        return positions
    return asked_for
