"""A BERT task as one ONNX graph, from token ids to its classes, tags or embedding."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers.processors import TemplateProcessing

from megatron_ptune.config.specs.architecture import Architecture, LearnedPositions
from megatron_ptune.config.specs.pooling_modes import pooling_modes
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.encoder_rows import TextEncoder
from megatron_ptune.formats.added_tokens import AddedTokens
from megatron_ptune.formats.format import FORMATS, Content, Export, Format
from megatron_ptune.formats.prompt_text import as_template, placed_parts
from megatron_ptune.formats.usage import USAGE, json_file, usage_of
from megatron_ptune.tasks.objective import row_encoder_for
from megatron_ptune.utils.errors import UserError

if TYPE_CHECKING:
    from megatron_ptune.formats.converters.onnx.encoder import EncoderGraph

_OBJECTIVES = ("classification", "multi-label-classification", "token-classification", "retrieval")


class OnnxFormat(Format):
    """`--format onnx`: a graph of one task, with its tokenizer."""

    generates = False
    holds_adapters = True
    single_task_file = "A graph"

    def unsupported_reason(self, task: TaskSpec, architecture: Architecture) -> str | None:
        if task.objective not in _OBJECTIVES:
            return f"it has no place for {task.objective}. Use ptune"
        is_grouped = architecture.key_heads != architecture.heads
        if is_grouped or not isinstance(architecture.positions, LearnedPositions):
            return "its BERT has learned positions, and no grouped queries. Use ptune"
        return None

    def files(self, export: Export, output: Path) -> dict[Path, Content]:
        if find_spec("onnx") is None:
            raise UserError(
                "--format onnx needs a package. Run pip install 'megatron-ptune[onnx]'."
            )
        from megatron_ptune.formats.converters.onnx.encoder import INPUTS, EncoderGraph, InputFormat

        (task,), architecture = export.tasks, export.backbone.architecture
        spec, encoders = task.spec, _text_encoders(export)
        is_deep, encoder = spec.depth != "input", next(iter(encoders.values()))
        # A marker further in has a place that depends on the row, so only the text can give it.
        inserts = is_deep or all(
            x.task.template.starts_with_its_only_marker for x in encoders.values()
        )
        tokens = AddedTokens(encoder.tokenizer, architecture.vocab_size, [] if inserts else [spec])
        _add_boundaries(tokens, encoder)
        prompt_leads = is_deep or spec.row_format.bos_after_prompt
        form = InputFormat(
            first_virtual_id=tokens.first_id,
            inserted=spec.virtual_tokens if inserts else 0,
            opening=0 if prompt_leads else len(encoder.boundaries.opening),
            separator=encoder.second_type_after,
        )
        usage = usage_of(export) | {
            "labels": spec.choices,
            "virtual_tokens": tokens.spellings,
            "prompts": {name: _prompt(x, tokens) for name, x in encoders.items()},
        }
        graph = EncoderGraph(export.checked_weights(), architecture, task.prompt, form)
        longest = spec.row_format.max_seq_length - form.inserted
        files = {
            USAGE: json_file(usage),
            **tokens.files(model_max_length=longest, model_input_names=INPUTS),
            **_graph_files(graph, export),
        }
        if spec.choices:
            files["labels.json"] = json_file(spec.choices)
        return {output / name: content for name, content in files.items()}


def _graph_files(graph: "EncoderGraph", export: Export) -> dict[str, Content]:
    from megatron_ptune.model.layers.sentence_layers import read_dense_layers  # it needs torch

    spec, backbone = export.tasks[0].spec, export.backbone
    if spec.objective != "retrieval":
        return graph.head_files(spec.objective, spec.choice_temperature)
    options, hidden_size = spec.options, backbone.architecture.hidden_size
    dense = read_dense_layers(backbone.folder, hidden_size) if options["dense"] else []
    modes, normalizes = pooling_modes(options["pooling"]), options["normalize"] is not False
    return graph.embedding_files(modes, dense, normalizes=normalizes)


def _text_encoders(export: Export) -> dict[str, TextEncoder]:
    """Returns an encoder for each kind of text that the task reads."""
    spec = export.tasks[0].spec
    encoder = row_encoder_for(spec, export.tokenizer, export.backbone.architecture)
    assert isinstance(encoder, TextEncoder)
    return {spec.name + suffix: x for suffix, x in encoder.text_encoders.items()}


def _add_boundaries(tokens: AddedTokens, encoder: TextEncoder) -> None:
    """Make the tokenizer put the task's own special tokens around a text, or around a pair."""
    boundaries, backend = encoder.boundaries, tokens.backend
    between = backend.encode(encoder.tokenizer.pair_format.separator, add_special_tokens=False).ids
    groups = boundaries.opening, between, boundaries.encoder_closing
    opening, separator, closing = ([tokens.spelled([id_]) for id_ in ids] for ids in groups)
    backend.post_processor = TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *separator, "$B", *closing],
        special_tokens=[
            (x, backend.token_to_id(x)) for x in sorted({*opening, *separator, *closing})
        ],
    )


def _prompt(encoder: TextEncoder, tokens: AddedTokens) -> str:
    parts = placed_parts(encoder, tokens, whole=False)
    if parts is None:
        raise UserError(
            f"No text gives the tokens that {encoder.task.name!r} was tuned with. Tune it with one "
            "marker, at the template's start."
        )
    return as_template(parts)


FORMATS.register("onnx", OnnxFormat())
