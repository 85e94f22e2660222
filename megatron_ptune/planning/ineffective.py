"""Checks between settings of different sections, for a run that is about to start."""

from collections import Counter
from collections.abc import Iterator

from megatron_ptune.config.schema import Config, ModelConfig
from megatron_ptune.config.section import Section
from megatron_ptune.config.task import METRICS_OF
from megatron_ptune.utils.errors import UserError, counted, suggest

_ENCODER_KEYS = ("encoder_hidden", "num_layers", "dropout", "init_std", "output_scale")
_KEYS_AN_ENCODER_READS = {
    "tpmlp": {"encoder_hidden", "dropout", "output_scale", "init_std"},
    "mlp": {"encoder_hidden", "dropout", "output_scale", "num_layers"},
    "lstm": {"encoder_hidden", "dropout", "output_scale", "num_layers"},
    "embedding": set(),
}


def settle_tasks(model: ModelConfig) -> None:
    """Fill in which tasks train and how their prompts start, and check that they can."""
    names = [task.taskname for task in model.task_templates]
    if not names:
        raise UserError("model.task_templates is empty. Add a task with a prompt_template.")
    model.new_tasks = model.new_tasks or names
    for key, listed in (("task_templates", names), ("new_tasks", model.new_tasks)):
        for name, count in Counter(listed).items():
            if count > 1:
                raise UserError(f"model.{key} has the task {name!r} {count} times. Keep one.")
            if name not in names:
                raise UserError(f"model.{key}: {name!r} has no template. {suggest(name, names)}")
    _hand_defaults_to_tasks(model)
    if model.virtual_prompt_style == "no-prompts":
        if task := next((task for task in model.new_templates if task.has_head), None):
            raise UserError(
                f"The task {task.taskname!r} cannot be scored untuned, since its head is trained. "
                "For a linear probe, train it with total_virtual_tokens: 0."
            )
        return
    for task in model.new_templates:
        is_a_probe = task.has_head and model.virtual_prompt_style == "prompt-tuning"
        if not (task.total_virtual_tokens or is_a_probe):
            raise UserError(
                f"The task {task.taskname!r} has no virtual tokens to train. Start its "
                "prompt_template with <|VIRTUAL_PROMPT_0|> and set total_virtual_tokens (try 20)."
            )
        if model.is_deep and not task.starts_with_its_only_marker:
            raise UserError(
                f"The task {task.taskname!r} has a marker after its start, but a deep prompt "
                "precedes the whole input. Keep one marker, at the very start, or none."
            )
    if model.starts_from_words:
        _settle_prompt_starts(model)


def _hand_defaults_to_tasks(model: ModelConfig) -> None:
    """Stored with each task, they stay its own in other archives, and a later option still wins."""
    for task in model.new_templates:
        if task.objective != "generation":
            if model.validation_metric in METRICS_OF[task.objective][1:]:
                task.validation_metric = model.validation_metric
            continue
        if model.validation_metric not in (None, *METRICS_OF["generation"]):
            raise UserError(
                f"model.validation_metric {model.validation_metric} is not for generation."
            )
        task.tokens_to_generate = task.tokens_to_generate or model.inference.tokens_to_generate
        if task.answer_field is not None:
            task.validation_metric = task.validation_metric or model.validation_metric
    model.inference.tokens_to_generate = None


def _settle_prompt_starts(model: ModelConfig) -> None:
    starts, tasks = model.prompt_tuning, model.new_tasks
    for key in ("new_prompt_init_methods", "new_prompt_init_text"):
        given = len(getattr(starts, key))
        if given not in (0, len(tasks)):
            raise UserError(
                f"model.prompt_tuning.{key} has {counted(given, 'value')}. "
                f"Give one for each new task, in this order: {', '.join(tasks)}."
            )
    texts = starts.new_prompt_init_text or [None for _ in tasks]
    olds = [task.init_from_task for task in model.new_templates]
    methods = starts.new_prompt_init_methods or [
        "task" if old else "text" if text else "auto" for old, text in zip(olds, texts, strict=True)
    ]
    for task, method, text, old in zip(tasks, methods, texts, olds, strict=True):
        if method == "task" and old is None:
            raise UserError(
                f"The prompt of {task!r} starts from a task. Name it in init_from_task."
            )
        if method != "task" and old not in (None, task):
            raise UserError(
                f"The prompt of {task!r} has init_from_task, so its entry in "
                f"model.prompt_tuning.new_prompt_init_methods must be task, not {method}."
            )
        if method == "random" and model.is_deep:
            raise UserError(
                f"The prompt of {task!r} cannot start at random: {model.method} starts from real "
                "tokens. Use vocab or text in model.prompt_tuning.new_prompt_init_methods."
            )
        if method == "text" and not (text and text.strip()):
            raise UserError(
                f"The prompt of {task!r} starts from text, but has none. "
                "Give it in model.prompt_tuning.new_prompt_init_text."
            )
    starts.new_prompt_init_methods, starts.new_prompt_init_text = methods, texts


def check_batch_ramp(model: ModelConfig) -> None:
    if model.rampup_batch_size is None:
        return
    start, increment, _ = model.rampup_batch_size
    climb = model.global_batch_size - start
    if climb <= 0 or climb % increment:
        raise UserError(
            f"model.rampup_batch_size: steps of {increment} from {start} do not lead up to "
            f"global_batch_size {model.global_batch_size}. Change the start or the increment."
        )


def settings_without_effect(config: Config, encoder_decoder: bool) -> Iterator[str]:
    """A sentence for each setting that another setting, or the backbone, leaves unread."""
    model = config.model
    style, encoder = model.virtual_prompt_style, model.p_tuning.encoder_type

    def unread(path: str, section: Section, reason: str, *keys: str) -> Iterator[str]:
        return (f"{path}.{key} has no effect {reason}." for key in section.changed(*keys))

    if not model.starts_from_words:
        yield from unread("model", model, f"with {model.method}", "prompt_tuning")
    else:
        starts = model.prompt_tuning
        for task, method, text in zip(
            model.new_tasks,
            starts.new_prompt_init_methods,
            starts.new_prompt_init_text,
            strict=True,
        ):
            if text and method != "text":
                yield f"new_prompt_init_text has no effect on {task!r}, whose method is {method}."
    if model.is_deep:
        yield from unread(
            "model.prompt_tuning", model.prompt_tuning, f"with {style}", "start_scale"
        )
    if style != "p-tuning":
        yield from unread("model", model, f"with {style}", "p_tuning")
    else:
        keys = [key for key in _ENCODER_KEYS if key not in _KEYS_AN_ENCODER_READS[encoder]]
        yield from unread("model.p_tuning", model.p_tuning, f"with {encoder}", *keys)
    if model.optim.name in ("muon", "adafactor"):
        yield from unread("model.optim", model.optim, f"with {model.optim.name}", "betas")
    if model.optim.name not in (None, "muon"):
        yield from unread("model.optim", model.optim, f"with {model.optim.name}", "momentum")
    if model.optim.sched.name == "WarmupPolicy":
        keys = ["min_lr", "constant_steps"]
        yield from unread("model.optim.sched", model.optim.sched, "at a constant rate", *keys)
    if config.trainer.precision != "16":
        keys = ["native_amp_init_scale", "native_amp_growth_interval", "hysteresis"]
        yield from unread("model", model, "unless trainer.precision is 16", *keys)
    if model.activations_checkpoint_granularity != "full":
        keys = ["activations_checkpoint_method", "activations_checkpoint_num_layers"]
        yield from unread("model", model, "unless the granularity is full", *keys)
    if model.tensor_model_parallel_size == 1:
        yield from unread("model", model, "without tensor parallelism", "sequence_parallel")
    manager = config.exp_manager
    if manager.explicit_log_dir:
        yield from unread("exp_manager", manager, "with explicit_log_dir", "exp_dir")
    if not manager.create_wandb_logger:
        yield from unread(
            "exp_manager", manager, "without create_wandb_logger", "wandb_logger_kwargs"
        )
    if manager.early_stopping is None:
        keys = ["early_stopping_callback_params"]
        yield from unread("exp_manager", manager, "while early stopping is off", *keys)
    yield from (f"model.inference.{sentence}" for sentence in model.inference.without_effect())
    for split in ("train", "validation", "test"):
        if getattr(model.data, f"{split}_ds"):
            yield from unread("model.data", model.data, f"beside {split}_ds", f"{split}_manifest")
    keys = ["num_workers", "persistent_workers", "pin_memory"]
    yield from unread("model.data", model.data, "on rows that are tokenised already", *keys)
    if all(task.is_chat for task in model.new_templates):
        yield from unread("model.data", model.data, "on a chat's own special tokens", "add_eos")
        if model.data.add_bos and not all(task.chat_format for task in model.new_templates):
            yield "model.data.add_bos has no effect on a chat's own special tokens."
    if encoder_decoder:
        is_nemos = model.language_model_path.endswith(".nemo")
        if config.trainer.precision == "16" and not is_nemos:
            yield "T5 can overflow in trainer.precision 16, since it was trained in bf16. Use that."
        for index, template in enumerate([] if is_nemos else model.task_templates):
            path = f"model.task_templates[{index}]"
            yield from unread(path, template, "on T5, which learns answers", "answer_only_loss")
    else:
        keys = ["add_sentinel_to_input", "add_eos_to_decoder_output", "decoder_starts_with_pad"]
        yield from unread("model.data", model.data, "without an encoder", *keys)
