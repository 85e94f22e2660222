"""`ptune check`: what a run would see and need, worked out without torch or any weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from megatron_ptune.config.data_section import TokenizerConfig
from megatron_ptune.config.model_section import Quantization
from megatron_ptune.config.specs.execution import Placement
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.weight_format import WeightFormat
from megatron_ptune.config.trainer_section import Precision
from megatron_ptune.config.yaml_io import ConfigSource, as_override
from megatron_ptune.data.encoder_rows import texts_of
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.rows import EXTERNAL, Row, TokenIds
from megatron_ptune.data.spool import spooled
from megatron_ptune.data.tokenization.tokenizer import Tokenizer
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.parallel.environment import cpu_has_bf16, host_memory
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.check.memory import StageMemory, estimate_memory
from megatron_ptune.training.check.stand_in_tokenizer import write_stand_in_tokenizer
from megatron_ptune.training.plan.exports import export_obstacles
from megatron_ptune.training.plan.job import Job, read_job
from megatron_ptune.training.plan.planner import open_job, plan_documents, plan_run
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.utils.errors import NoTokenizerError, UserError, counted
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_BINS = 8
_BAR_WIDTH = 40
_GPU_BYTES = 80 * 10**9
_SMALLER_FORMS: tuple[Quantization, ...] = ("int8", "nf4")
_ANSWERS_SHOWN = 12
_CHARACTERS_SHOWN = 600


def preview(source: ConfigSource, overrides: Sequence[str], rows_shown: int) -> str:
    """Returns the preview, or raises any error that `train` would before it loads the weights."""
    if rows_shown < 0:
        raise UserError(f"--rows is {rows_shown}. Give 0 or more.")
    job = read_job(source, overrides)
    backbone, placement = open_job(job, _planned_ranks(job))
    try:
        return _preview(job, backbone, placement, rows_shown)
    except NoTokenizerError as error:
        if job.config.model.tokenizer != TokenizerConfig():
            raise
        logger.warning(f"{error} Training needs it; here the counts of tokens are estimates.")
    with TemporaryDirectory() as folder:
        path = write_stand_in_tokenizer(job, backbone.architecture.vocab_size, Path(folder))
        job = job.with_overrides([as_override("model.tokenizer.model", str(path))])
        return _preview(job, backbone, placement, rows_shown)


def _preview(job: Job, backbone: Backbone, placement: Placement, rows_shown: int) -> str:
    stand_ins = {
        x.task.name: spooled("questions", x.stand_in_rows(), job.cache_folder)
        for x in plan_documents(job, backbone)
    }
    plan = plan_run(job, backbone, placement, written_rows=stand_ins)
    sections = [_task(plan, task, rows_shown) for task in plan.prompts.tasks.values()]
    return "\n\n".join("\n".join(lines) for lines in (*sections, _run(plan)))


def _planned_ranks(job: Job) -> int:
    """How many ranks the run would have, which may well be started on several nodes."""
    model, trainer = job.config.model, job.config.trainer
    if trainer.devices is not None:
        return trainer.devices * (trainer.num_nodes or 1)
    replicas = 1 if model.data_parallel_size == "auto" else model.data_parallel_size
    return model.tensor_model_parallel_size * model.pipeline_model_parallel_size * replicas


def _task(plan: RunPlan, task: TaskSpec, rows_shown: int) -> Iterator[str]:
    data = plan.data
    splits = {"training": data.training, "validation": data.validation, "test": data.test}
    splits = {name: rows.of(task.name) for name, rows in splits.items() if rows.of(task.name)}
    sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items()) or "no"
    yield f"Task {task.name}: {sizes} rows"
    if not splits:
        return
    name, examples = next(iter(splits.items()))
    if rows_shown:
        yield "\nRows as the model sees them. [n virtual] is the prompt; the loss is on «this»."
    for row in examples.rows[:rows_shown]:
        yield from _row(row, plan.tokenizer)
    yield f"\nTokens in a {name} row (limit {task.row_format.max_seq_length}):"
    yield from _histogram(examples)
    objective = OBJECTIVES[task.objective]
    for shown in objective.preview(task, examples, plan.tokenizer, plan.backbone.architecture):
        yield from [shown] if isinstance(shown, str) else _row(shown, plan.tokenizer)
    if examples[0].answer is not None:
        yield from _answers(examples)
    yield ""
    for name, rows in splits.items():
        tokens = rows.total("encoder_tokens") + rows.total("decoder_tokens")
        facts = [
            f"{counted(rows.total('truncated'), 'row')} truncated",
            f"{rows.total('unknown_tokens') / tokens:.2%} of tokens unknown",
        ]
        if name != "training" and "training" in splits:
            facts.append(_overlap(rows, splits["training"]))
        yield f"{name.capitalize()}: {'; '.join(facts)}"
    yield from _exports(plan, task)


def _exports(plan: RunPlan, task: TaskSpec) -> Iterator[str]:
    reasons = export_obstacles(plan, task)
    possible = [name for name, reason in reasons.items() if reason is None]
    yield f"Can be exported as: {', '.join(possible) or 'none'}"
    yield from (f"  not as {name}: {reason}" for name, reason in reasons.items() if reason)


def _row(row: Row, tokenizer: Tokenizer) -> Iterator[str]:
    yield f"  {row.origin}{' (truncated)' if row.truncated else ''}"
    if row.labels is not None:
        for ids in texts_of(row):
            yield f"    {_spelt(ids, tokenizer)}"
        if len(row.labels.text_lengths) == 1:
            yield f"    «{_one_line(' '.join(row.labels.names))}»"
        return
    if row.encoder_ids is not None:
        yield f"    encoder: {_spelt(row.encoder_ids, tokenizer)}"
    label = "" if row.encoder_ids is None else "decoder: "
    yield f"    {label}{_spelt(row.decoder_ids, tokenizer, (row.target_positions + 1).tolist())}"


def _spelt(ids: TokenIds, tokenizer: Tokenizer, targets: Sequence[int] = ()) -> str:
    kinds = np.where(ids < 0, "virtual", "read")
    kinds[list(targets)] = "loss"
    kinds[ids == EXTERNAL] = "speech"
    pieces, before = [], list[int]()
    for kind, group in groupby(zip(kinds, ids.tolist(), strict=True), key=lambda pair: pair[0]):
        stretch = [id_ for _, id_ in group]
        if kind in ("virtual", "speech"):
            pieces.append(f"[{len(stretch)} {kind}]")
            continue
        # After the tokens before them, because SentencePiece drops a text's first space.
        text = tokenizer.spell(before + stretch).removeprefix(tokenizer.spell(before))
        pieces.append(f"«{_one_line(text)}»" if kind == "loss" else _one_line(text))
        before = stretch
    return "".join(pieces)


def _one_line(text: str) -> str:
    if len(text) > _CHARACTERS_SHOWN:
        half = _CHARACTERS_SHOWN // 2
        text = f"{text[:half]}[{len(text) - 2 * half:,} more characters]{text[-half:]}"
    return text.replace("\n", "\\n")


def _histogram(examples: Examples) -> Iterator[str]:
    lengths = np.maximum(examples.column("encoder_tokens"), examples.column("decoder_tokens"))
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


def _overlap(rows: Examples, training: Examples) -> str:
    seen = rows.where(np.isin(rows.column("input_hash"), training.column("input_hash")))
    first = f" (first: {seen[0].row.origin})" if seen else ""
    return f"{counted(len(seen), 'row')} also in training{first}"


def _run(plan: RunPlan) -> Iterator[str]:
    batch, placement = plan.loop.batch, plan.placement
    yield (
        f"Run: {plan.prompts.method}, {counted(plan.loop.schedule.total_steps, 'step')} of "
        f"{batch.global_size} rows, at most {batch.micro_size} in a microbatch"
    )
    yield f"Layout: {placement.layout}, {counted(placement.layout.world_size, 'rank')}"
    if placement.accelerator != "gpu":
        usual: Precision = "bf16" if cpu_has_bf16() else "32"
        yield from _memory(plan, plan.kernels.precision or usual, on_gpu=False)
    if placement.accelerator != "cpu":
        yield from _memory(plan, plan.kernels.precision or "bf16", on_gpu=True)
    yield f"Backbone: {plan.backbone.folder.whereabouts()}"
    if plan.prompts.external_widths:
        yield f"Speech encoder: {plan.external_encoder.whereabouts()}"


def _memory(plan: RunPlan, precision: Precision, *, on_gpu: bool) -> Iterator[str]:
    yield f"Memory of a rank on a {'GPU' if on_gpu else 'CPU'}, estimated, without PyTorch's own:"
    matmul_bytes = 4 if precision == "32" else 2
    estimates = estimate_memory(plan, matmul_bytes, on_gpu=on_gpu)
    for layers, memory in zip(plan.placement.stages, estimates, strict=True):
        yield (
            f"  precision {precision}, layers {layers[0] + 1}-{layers[-1] + 1}: "
            f"{memory.weights / 1e6:,.0f} MB of weights + "
            f"{memory.activations / 1e6:,.0f} MB of activations"
        )
    if not on_gpu and plan.kernels.matmul in ("auto", "onednn-packed"):
        yield "  Packed weights are held twice; model.matmul=torch avoids them."
    room = _GPU_BYTES if on_gpu else host_memory() // plan.placement.layout.world_size
    if _most(estimates) > room:
        yield f"  That is more than {'an 80 GB GPU has' if on_gpu else 'this machine has'}."
        weights = plan.kernels.weight_format
        switches = {
            "fp8": weights.fp8,
            "transformer_engine": plan.kernels.transformer_engine,
            "integer_products": weights.integer_products,
        }
        excluded = [key for key, is_on in switches.items() if is_on]
        for kind in _SMALLER_FORMS:
            kernels = replace(plan.kernels, weight_format=WeightFormat(kind))
            quantized = replace(plan, kernels=kernels)
            size = _most(estimate_memory(quantized, matmul_bytes, on_gpu=on_gpu))
            settings = [f"model.quantization={kind}", *(f"model.{x}=false" for x in excluded)]
            if size < _most(estimates):
                yield f"  With {' '.join(settings)} it is {size / 1e6:,.0f} MB."


def _most(estimates: list[StageMemory]) -> int:
    return max(memory.weights + memory.activations for memory in estimates)
