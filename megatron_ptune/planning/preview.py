"""`ptune check`: what a run would see and need, worked out without torch or any weights."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from megatron_ptune.backbones.backbone import open_backbone
from megatron_ptune.config.yaml_io import ConfigSource
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.rows import FRAME, Row, TokenIds
from megatron_ptune.interop.obstacles import FORMATS, obstacle
from megatron_ptune.planning.ineffective import settings_without_effect
from megatron_ptune.planning.memory import estimate_memory
from megatron_ptune.planning.run_plan import Plan, plan_run
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.speech.whisper_files import SpeechEncoderFiles
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.training.job import read_config
from megatron_ptune.utils.errors import UserError, counted

logger = logging.getLogger(__name__)

_BINS = 8
_BAR_WIDTH = 40
_ANSWERS_SHOWN = 12
_CHARACTERS_SHOWN = 600


def preview(source: ConfigSource, overrides: Sequence[str], rows_shown: int) -> str:
    """Raises the errors that `train` would raise before it loads the weights."""
    if rows_shown < 0:
        raise UserError(f"--rows is {rows_shown}. Give 0 or more.")
    config, restored = read_config(source, overrides)
    model = config.model
    trainer = config.trainer
    if trainer.devices is not None:
        trainer.devices *= trainer.num_nodes or 1
    else:  # the run itself may well be started by torchrun
        replicas = 1 if model.data_parallel_size == "auto" else model.data_parallel_size
        ranks = model.tensor_model_parallel_size * model.pipeline_model_parallel_size
        trainer.devices = ranks * replicas
    trainer.num_nodes = None
    backbone = open_backbone(config)
    for sentence in settings_without_effect(config, backbone.architecture.has_encoder):
        logger.warning(sentence)
    plan = plan_run(config, backbone, restored)
    sections = [_task(plan, task, rows_shown) for task in model.new_tasks] + [_run(plan)]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _task(plan: Plan, task: str, rows_shown: int) -> Iterator[str]:
    splits = {"training": plan.training, "validation": plan.validation, "test": plan.test}
    splits = {name: own for name, examples in splits.items() if (own := examples.of(task))}
    sizes = ", ".join(f"{len(own):,} {name}" for name, own in splits.items()) or "no"
    yield f"Task {task}: {sizes} rows"
    if not splits:
        return
    name, examples = next(iter(splits.items()))
    if rows_shown:
        yield "\nRows as the model sees them. [n virtual] is the prompt; the loss is on «this»."
    for row in examples.rows[:rows_shown]:
        yield from _row(row, plan.tokenizer)
    yield f"\nTokens in a {name} row (limit {plan.config.model.data.max_seq_length}):"
    yield from _histogram(examples)
    if examples[0].answer is not None:
        yield from _answers(examples)
    yield ""
    for name, own in splits.items():
        tokens = own.total("source_tokens") + own.total("text_tokens")
        facts = [
            f"{counted(own.total('truncated'), 'row')} truncated",
            f"{own.total('unknown_tokens') / tokens:.2%} of tokens unknown",
        ]
        if name != "training" and "training" in splits:
            facts.append(_overlap(own, splits["training"]))
        yield f"{name.capitalize()}: {'; '.join(facts)}"
    yield from _exports(plan, task)


def _exports(plan: Plan, name: str) -> Iterator[str]:
    model = plan.config.model
    (task,) = (task for task in model.new_templates if task.taskname == name)
    facts = task, model.prompt_depths.get(name), model.data, plan.backbone.architecture
    reasons = {
        target: obstacle(target, *facts, has_speech=name in plan.frame_widths) for target in FORMATS
    }
    yield f"Can be exported as: {', '.join(x for x in FORMATS if not reasons[x]) or 'none'}"
    yield from (f"  not as {target}: {reason}" for target, reason in reasons.items() if reason)


def _row(row: Row, tokenizer: Tokenizer) -> Iterator[str]:
    yield f"  {row.origin}{' (truncated)' if row.truncated else ''}"
    if row.marks is not None:
        for ids in row.texts:
            yield f"    {_spelt(ids, len(ids), tokenizer)}"
        if len(row.marks.lengths) == 1:
            yield f"    «{_one_line(' '.join(row.marks.labels))}»"
        return
    if row.source is not None:
        yield f"    encoder: {_spelt(row.source, len(row.source), tokenizer)}"
    label = "" if row.source is None else "decoder: "
    yield f"    {label}{_spelt(row.text, row.loss_start, tokenizer)}"


def _spelt(ids: TokenIds, loss_start: int, tokenizer: Tokenizer) -> str:
    kinds = np.where(ids < 0, "virtual", np.where(np.arange(len(ids)) < loss_start, "read", "loss"))
    kinds[ids == FRAME] = "speech"
    pieces, before = [], list[int]()
    for kind, group in groupby(zip(kinds, ids.tolist(), strict=True), key=lambda pair: pair[0]):
        own = [id_ for _, id_ in group]
        if kind in ("virtual", "speech"):
            pieces.append(f"[{len(own)} {kind}]")
            continue
        # After the tokens before them, because SentencePiece drops a text's first space.
        text = tokenizer.spell(before + own).removeprefix(tokenizer.spell(before))
        pieces.append(f"«{_one_line(text)}»" if kind == "loss" else _one_line(text))
        before = own
    return "".join(pieces)


def _one_line(text: str) -> str:
    if len(text) > _CHARACTERS_SHOWN:
        half = _CHARACTERS_SHOWN // 2
        text = f"{text[:half]}[{len(text) - 2 * half:,} more characters]{text[-half:]}"
    return text.replace("\n", "\\n")


def _histogram(examples: Examples) -> Iterator[str]:
    lengths = np.maximum(examples.column("source_tokens"), examples.column("text_tokens"))
    least, most = int(lengths.min()), int(lengths.max())
    width = math.ceil((most - least + 1) / _BINS)
    counts = np.bincount((lengths - least) // width)
    for number, count in enumerate(counts):
        start = least + number * width
        span = f"{start}-{min(most, start + width - 1)}" if width > 1 else str(start)
        bar = "#" * math.ceil(_BAR_WIDTH * count / counts.max())
        yield f"  {span:>11} {count:>9,} {bar}".rstrip()


def _answers(examples: Examples) -> Iterator[str]:
    distinct, counts = examples.distinct_answers()
    yield f"\n{counted(len(distinct), 'different answer')}:"
    for example, count in zip(distinct[:_ANSWERS_SHOWN], counts, strict=False):
        yield f"  {count:>9,}  {_one_line(example.answer or '')}"
    if rest := counts[_ANSWERS_SHOWN:].tolist():
        rarest = counted(rest[-1], "row")
        yield f"  {sum(rest):>9,}  in {len(rest):,} others; the rarest has {rarest}"


def _overlap(own: Examples, training: Examples) -> str:
    seen = own.where(np.isin(own.column("input_hash"), training.column("input_hash")))
    first = f" (first: {seen[0].row.origin})" if seen else ""
    return f"{counted(len(seen), 'row')} also in training{first}"


def _run(plan: Plan) -> Iterator[str]:
    model, backbone, precision = plan.config.model, plan.backbone, plan.config.trainer.precision
    yield (
        f"Run: {model.method}, {counted(plan.total_steps, 'step')} of {model.global_batch_size} "
        f"rows, at most {model.micro_batch_size} in a microbatch"
    )
    yield f"Layout: {backbone.layout}, {counted(backbone.layout.world_size, 'rank')}"
    yield "Memory on a rank, estimated, without PyTorch's own:"
    for name in [precision] if precision else ["32", "bf16"]:
        stages = zip(backbone.stages, estimate_memory(plan, 4 if name == "32" else 2), strict=True)
        for layers, memory in stages:
            yield (
                f"  precision {name}, layers {layers[0] + 1}-{layers[-1] + 1}: "
                f"{memory.weights / 1e6:,.0f} MB of weights + "
                f"{memory.activations / 1e6:,.0f} MB of activations"
            )
    yield f"Backbone: {_whereabouts(backbone.folder)}"
    if plan.frame_widths:
        yield f"Speech encoder: {_whereabouts(SpeechEncoderFiles(model.speech_encoder).folder)}"


def _whereabouts(folder: ModelFolder) -> str:
    missing = folder.missing_weights()
    if missing and folder.is_local:
        raise folder.error(f"has no {missing[0]}. Name a complete checkpoint")
    state = (
        f"not all local: `ptune download` fetches {', '.join(missing)}" if missing else "all local"
    )
    return f"{folder.name}; its files are {state}"
