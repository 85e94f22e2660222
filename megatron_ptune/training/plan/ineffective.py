"""Settings that are accepted but would do nothing, so that none is silently ignored."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from megatron_ptune.config.experiment import ExperimentConfig
from megatron_ptune.config.inference import BEAM_OPTIONS
from megatron_ptune.config.optimizer import OptimizerConfig
from megatron_ptune.config.schema import Config, ModelConfig
from megatron_ptune.config.section import Section
from megatron_ptune.config.specs.architecture import Architecture
from megatron_ptune.config.specs.task_request import TaskRequest
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.plan.job import Job

_ENCODER_KEYS = ("encoder_hidden", "num_layers", "dropout", "init_std", "output_scale")
_KEYS_AN_ENCODER_READS = {
    "tpmlp": {"encoder_hidden", "dropout", "output_scale", "init_std"},
    "mlp": {"encoder_hidden", "dropout", "output_scale", "num_layers"},
    "lstm": {"encoder_hidden", "dropout", "output_scale", "num_layers"},
    "embedding": set(),
}


def settings_without_effect(job: Job, architecture: Architecture) -> Iterator[str]:
    """Yields a sentence for each setting that another setting or the backbone leaves unread."""
    config, new_tasks = job.config, job.new_tasks
    yield from _of_the_method(config.model, new_tasks)
    yield from _of_the_optimizer(config.model.optim)
    yield from _of_the_machine(config)
    yield from _of_the_experiment(config.exp_manager)
    existing = [task.spec for task in job.existing_tasks.values()]
    if not _is_read("exp_manager.archive_teacher_prompt", [*job.requests.values(), *existing]):
        reason = "when no task has a teacher"
        yield from _unread("exp_manager", config.exp_manager, reason, "archive_teacher_prompt")
    yield from (f"model.inference.{x}" for x in config.model.inference.without_effect())
    if all(task.has_choices for task in new_tasks):
        yield from _unread("model.inference", config.model.inference, "on choices", *BEAM_OPTIONS)
    yield from _of_the_data(config.model, new_tasks)
    yield from _of_the_backbone(config, architecture)
    yield from _of_the_window(config.model, architecture)


def _unread(path: str, section: Section, reason: str, *keys: str) -> list[str]:
    return [f"{path}.{key} has no effect {reason}." for key in section.changed(*keys)]


def _is_read(key: str, tasks: Iterable[TaskRequest | TaskSpec]) -> bool:
    return any(key in OBJECTIVES[task.objective].run_keys for task in tasks)


def _of_the_method(model: ModelConfig, tasks: Sequence[TaskRequest]) -> Iterator[str]:
    style, encoder, inits = model.virtual_prompt_style, model.p_tuning, model.prompt_tuning
    if model.reads_prompt_tuning:
        for task in (x for x in tasks if x.init_text and x.init_method != "text"):
            yield (
                f"new_prompt_init_text has no effect on {task.name!r}, whose method is "
                f"{task.init_method}."
            )
    else:
        yield from _unread("model", model, f"with {model.method}", "prompt_tuning")
    if model.is_deep:
        yield from _unread("model.prompt_tuning", inits, f"with {style}", "start_scale")
    if model.lora is None:
        yield from _unread("model.optim", model.optim, "without model.lora", "adapter_lr")
    elif model.optim.adapter_lr is not None and not model.has_prompt:
        yield from _unread("model.optim", model.optim, "beside adapter_lr with no prompt", "lr")
    if style == "p-tuning":
        read = _KEYS_AN_ENCODER_READS[encoder.encoder_type]
        keys = [key for key in _ENCODER_KEYS if key not in read]
        yield from _unread("model.p_tuning", encoder, f"with {encoder.encoder_type}", *keys)
    else:
        yield from _unread("model", model, f"with {style}", "p_tuning")


def _of_the_optimizer(optim: OptimizerConfig) -> Iterator[str]:
    name = optim.named_optimizer
    if name in ("muon", "adafactor"):
        yield from _unread("model.optim", optim, f"with {name}", "betas")
    if name not in (None, "muon"):
        yield from _unread("model.optim", optim, f"with {name}", "momentum")
    if optim.sched.name == "WarmupPolicy":
        keys = ["constant_steps"] if optim.sched.max_steps else ["min_lr", "constant_steps"]
        yield from _unread("model.optim.sched", optim.sched, "at a constant rate", *keys)


def _of_the_machine(config: Config) -> Iterator[str]:
    model = config.model
    if config.trainer.precision != "16":
        keys = ["native_amp_init_scale", "native_amp_growth_interval", "hysteresis"]
        yield from _unread("model", model, "unless trainer.precision is 16", *keys)
    if model.activations_checkpoint_granularity != "full":
        keys = ["activations_checkpoint_method", "activations_checkpoint_num_layers"]
        yield from _unread("model", model, "unless the granularity is full", *keys)
    if model.tensor_model_parallel_size == 1:
        yield from _unread("model", model, "without tensor parallelism", "sequence_parallel")


def _of_the_experiment(manager: ExperimentConfig) -> Iterator[str]:
    unread = partial(_unread, "exp_manager", manager)
    if manager.explicit_log_dir:
        yield from unread("with explicit_log_dir", "exp_dir")
    if not manager.create_wandb_logger:
        yield from unread("without create_wandb_logger", "wandb_logger_kwargs")
    if not manager.create_mlflow_logger:
        yield from unread("without create_mlflow_logger", "mlflow_logger_kwargs")
    if manager.early_stopping is None:
        yield from unread("while early stopping is off", "early_stopping_callback_params")


def _of_the_data(model: ModelConfig, tasks: Sequence[TaskRequest]) -> Iterator[str]:
    unread = partial(_unread, "model.data", model.data)
    if not model.data.keep_held_out:
        yield from unread("without keep_held_out", "parent_ds", "held_out_ds", "seen_ds")
    for split in ("train", "validation", "test"):
        if getattr(model.data, f"{split}_ds"):
            yield from unread(f"beside {split}_ds", f"{split}_manifest")
    if not (model.data.validation_share or _is_read("model.split_seed", tasks)):
        yield from _unread("model", model, "without data.validation_share", "split_seed")
    if not model.data.shuffle:
        yield from unread("without shuffle", "group_size")
    templates = [task.template for task in tasks]
    if all(x.is_chat for x in templates):
        yield from unread("on a chat's own special tokens", "add_eos")
        if model.data.add_bos and not all(x.chat_format or x.chat_template for x in templates):
            yield "model.data.add_bos has no effect on a chat's own special tokens."


def _of_the_backbone(config: Config, architecture: Architecture) -> Iterator[str]:
    if architecture.kind != "decoder":
        yield from _unread("model.data", config.model.data, "in an encoder", "group_size")
    if not architecture.has_encoder:
        keys = ["add_sentinel_to_input", "add_eos_to_decoder_output", "decoder_starts_with_pad"]
        yield from _unread("model.data", config.model.data, "without an encoder", *keys)
    if architecture.family not in ("t5", "mt5"):
        return
    if config.trainer.precision == "16":
        yield "T5 can overflow in trainer.precision 16, since it was trained in bf16. Use that."
    for index, template in enumerate(config.model.task_templates):
        path = f"model.task_templates[{index}]"
        yield from _unread(path, template, "on T5, which learns answers", "answer_only_loss")


def _of_the_window(model: ModelConfig, architecture: Architecture) -> Iterator[str]:
    if architecture.is_all_windowed or (model.is_deep and architecture.windows):
        return
    reason = f"with {model.method}" if architecture.windows else "without a sliding window"
    for index, task in enumerate(model.task_templates):
        if task.taskname in model.new_tasks:
            path = f"model.task_templates[{index}]"
            yield from _unread(path, task, reason, "visible_beyond_window")
