"""Everything about a run that can be known, and checked, before the weights are loaded."""

from dataclasses import dataclass

from megatron_ptune.backbones.backbone import Backbone
from megatron_ptune.config.schema import Config
from megatron_ptune.data.dataset import check_every_task_has_rows, load_split
from megatron_ptune.data.encoding import row_encoders
from megatron_ptune.data.rows import Row
from megatron_ptune.data.sampler import Sampler
from megatron_ptune.data.tokenizer import Tokenizer
from megatron_ptune.data.tokenizer_files import load_tokenizer
from megatron_ptune.errors import UserError
from megatron_ptune.training import defaults


@dataclass(frozen=True)
class Plan:
    config: Config
    backbone: Backbone
    tokenizer: Tokenizer
    training_rows: list[Row]
    validation_rows: list[Row]
    sampler: Sampler
    total_steps: int

    def validates_after(self, step: int, samples_before: int, samples_after: int) -> bool:
        interval = self.config.trainer.val_check_interval
        if isinstance(interval, int):
            is_due = step % interval == 0
        else:
            samples = max(1, round(interval * self.sampler.rows))
            is_due = samples_after // samples > samples_before // samples
        return bool(self.validation_rows) and (is_due or step == self.total_steps)


def plan_run(config: Config, backbone: Backbone) -> Plan:
    """Read the tokenizer and the data, and fill in the settings that follow from them."""
    model, trainer, architecture = config.model, config.trainer, backbone.architecture
    tokenizer = load_tokenizer(model.tokenizer, backbone.folder)
    defaults.settle_row_format(model, architecture, tokenizer)
    defaults.settle_encoder(model, architecture, backbone.layout)
    encoders = row_encoders(model, tokenizer, architecture.decoder_start)
    encoders = {task: encoders[task] for task in model.new_tasks}
    trains = model.virtual_prompt_style != "no-prompts"

    training_rows = []
    if trains:
        training_rows = load_split(model, "train_ds", encoders, architecture.vocab_size)
        check_every_task_has_rows(model.new_tasks, training_rows)
    validation_rows = load_split(model, "validation_ds", encoders, architecture.vocab_size)
    if not trains and not validation_rows:
        raise UserError("no-prompts only scores the backbone. Give it model.data.validation_ds.")
    defaults.settle_batches(model, backbone.layout, training_rows or validation_rows)
    validation_rows = _without_last_part(validation_rows, config)

    defaults.settle_length(trainer)
    sampler = Sampler(
        rows=len(training_rows),
        seed=model.seed,
        batch_size=model.global_batch_size,
        ramp=model.rampup_batch_size,
        shuffle=model.data.shuffle,
        max_epochs=trainer.max_epochs,
    )
    total_steps = sampler.count_steps(trainer.max_steps) if trains else 0
    defaults.settle_warmup(model.optim.sched, total_steps)
    return Plan(config, backbone, tokenizer, training_rows, validation_rows, sampler, total_steps)


def _without_last_part(rows: list[Row], config: Config) -> list[Row]:
    size = config.model.validation_global_batch_size
    assert size is not None
    if not (rows and config.model.validation_drop_last):
        return rows
    if len(rows) < size:
        raise UserError(
            f"model.validation_drop_last would drop all {len(rows)} validation rows, which do not "
            f"fill a batch of {size}. Turn it off, or lower model.validation_global_batch_size."
        )
    return rows[: len(rows) - len(rows) % size]
