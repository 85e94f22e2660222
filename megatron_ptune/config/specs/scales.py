"""The hyperparameters that follow the size of the backbone's embeddings, and so wait for them."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from megatron_ptune.config.optimizer import OptimizerName
from megatron_ptune.config.specs.hyperparameters import EncoderSpec, Hyperparameters, OptimizerSpec
from megatron_ptune.config.specs.marks import Free, Key
from megatron_ptune.utils.errors import UserError


class Rule(NamedTuple):
    """A number that is `factor` times the embeddings' RMS to the `power`."""

    factor: float
    power: int = 0

    def at(self, embedding_rms: float) -> float:
        """Returns two digits, which hide the rounding of the layout and read well in a config."""
        return float(f"{self.factor * embedding_rms**self.power:.2g}")


@dataclass(frozen=True, kw_only=True)
class Scales:
    """Rates, clipping and sizes. None is a number that is left to its rule, or is not needed."""

    lr: Annotated[float | None, Key("model.optim.lr")]
    module_lr: Annotated[float | None, Key("model.optim.module_lr")]
    adapter_lr: Annotated[float | None, Key("model.optim.adapter_lr")]
    clip_norm: Annotated[float | None, Key("trainer.gradient_clip_val")]
    start_scale: Annotated[float | None, Key("model.prompt_tuning.start_scale")]
    output_scale: Annotated[float | None, Key("model.p_tuning.output_scale")]

    def rates(self, factor: float = 1.0) -> dict[str, float]:
        """Returns the learning rates that the run has, times a factor, by their fields' names."""
        rates = {"lr": self.lr, "module_lr": self.module_lr, "adapter_lr": self.adapter_lr}
        return {name: float(f"{factor * x:.4g}") for name, x in rates.items() if x is not None}


@dataclass(frozen=True, kw_only=True)
class ScaleRules:
    """The rules for the scales that are left open. None is for one that the run does not need."""

    lr: Rule
    lr_on_small_start: Rule
    small_start_above: float
    """The embeddings' RMS above which a stored prompt that the run starts from counts as small."""
    module_lr: Rule | None
    adapter_lr: Rule | None
    """For an adapter beside a prompt. One that is alone has `lr`."""
    clip_norm: Rule
    output_scale: Rule | None
    large_start: float | None
    """The `start_scale` of a prompt whose steps are larger than an embedding."""
    start_follows_given_lr: bool
    min_lr: float

    def apply(self, given: Scales, embedding_rms: float) -> Scales:
        """Returns the given scales, with a number for each open one that the run needs."""

        def chosen(value: float | None, rule: Rule | None) -> float | None:
            return rule.at(embedding_rms) if value is None and rule is not None else value

        has_small_start = embedding_rms > self.small_start_above
        usual_lr = (self.lr_on_small_start if has_small_start else self.lr).at(embedding_rms)
        lr = given.lr or usual_lr
        if self.min_lr > lr:
            raise UserError(
                f"model.optim.sched.min_lr is {self.min_lr}, above model.optim.lr {lr}. Lower it."
            )
        outruns_embeddings = (lr if self.start_follows_given_lr else usual_lr) > embedding_rms
        return Scales(
            lr=lr,
            module_lr=chosen(given.module_lr, self.module_lr),
            adapter_lr=chosen(given.adapter_lr, self.adapter_lr),
            clip_norm=chosen(given.clip_norm, self.clip_norm),
            start_scale=given.start_scale or (self.large_start if outruns_embeddings else None),
            output_scale=chosen(given.output_scale, self.output_scale),
        )


@dataclass(frozen=True, kw_only=True)
class HyperparameterPlan:
    """A run's hyperparameters, which only need the RMS of the backbone's embeddings applied."""

    optimizer: Annotated[OptimizerName, Key("model.optim.name")]
    weight_decay: Annotated[float, Key("model.optim.weight_decay")]
    betas: Annotated[tuple[float, float], Key("model.optim.betas")]
    momentum: Annotated[float | None, Key("model.optim.momentum")]
    """Muon's momentum. It always has one."""
    per_task: Annotated[bool, Key("model.optim.per_task")]
    encoder: Free[EncoderSpec | None]
    """The `PromptPlan`'s encoder, which is still to get its `output_scale` from the scales."""
    scales_start: Free[bool]
    """Whether the method reads `start_scale`."""
    scales: Scales
    rules: Free[ScaleRules | None]
    """None when nothing trains."""

    def at(self, embedding_rms: float) -> tuple[Hyperparameters | None, Scales]:
        """Returns the hyperparameters, or None if nothing trains, and the scales that they have."""
        if self.rules is None:
            return None, self.scales
        scales = self.rules.apply(self.scales, embedding_rms)
        assert scales.lr is not None
        optimizer = OptimizerSpec(
            name=self.optimizer,
            lr=scales.lr,
            module_lr=scales.module_lr or scales.lr,
            adapter_lr=scales.adapter_lr or scales.lr,
            weight_decay=self.weight_decay,
            betas=self.betas,
            momentum=self.momentum or 0.0,
            clip_norm=scales.clip_norm or 0.0,
            per_task=self.per_task,
        )
        encoder = self.encoder and replace(self.encoder, output_scale=scales.output_scale or 1.0)
        init_scale = (scales.start_scale or 1.0) if self.scales_start else 1.0
        return Hyperparameters(optimizer=optimizer, encoder=encoder, init_scale=init_scale), scales
