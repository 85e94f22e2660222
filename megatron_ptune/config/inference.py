"""`model.inference`, and the file of NeMo's inference keys that `ptune predict --config` reads."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megatron_ptune.config.section import (
    Count,
    Integer,
    Name,
    Names,
    NonNegative,
    Positive,
    Section,
    SettingError,
    Size,
    SplitRank,
)
from megatron_ptune.interop.nemo.training_config import accelerator_here

Metric = Annotated[
    Literal["accuracy", "macro_f1", "token_f1", "bleu", "rouge", "entity_f1", "mrr"],
    BeforeValidator(lambda name: "macro_f1" if name == "f1" else name),
]


class InferenceConfig(Section):
    greedy: bool | None = None
    temperature: NonNegative | None = None
    top_k: Count = 0
    top_p: Annotated[NonNegative, Field(le=1)] = 1.0
    repetition_penalty: Positive = 1.0
    seed: Integer | None = None
    tokens_to_generate: Size | None = None
    min_tokens_to_generate: Count = 0
    end_strings: Names = []
    add_BOS: bool | None = None  # noqa: N815 (NeMo's spelling)
    compute_logprob: bool = False
    max_batch_size: Size = 32
    enable_flash_decode: bool | None = None
    inference_batch_times_seqlen_threshold: Size = 512

    @model_validator(mode="after")
    def _least_is_not_more_than_most(self) -> Self:
        if self.min_tokens_to_generate > (self.tokens_to_generate or self.min_tokens_to_generate):
            raise SettingError(
                "min_tokens_to_generate", "is more than tokens_to_generate. Lower it"
            )
        return self

    @property
    def samples(self) -> bool:
        """Decoding is greedy unless `greedy` is false or a setting of sampling is given."""
        if self.greedy is None:
            return bool(self.changed("temperature", "top_k", "top_p")) and self.temperature != 0
        return not self.greedy and self.temperature != 0

    def without_effect(self) -> list[str]:
        keys = self.changed("top_k", "top_p", "seed")
        keys += [] if self.temperature in (None, 0, 1) else ["temperature"]
        return [] if self.samples else [f"{key} has no effect on greedy decoding." for key in keys]


class _PredictTrainer(Section):
    devices: Size | None = None
    num_nodes: Size = 1
    accelerator: Name | None = None
    precision: Name | None = None
    logger: bool = False


class _PredictInference(InferenceConfig):
    batch_size: Size | None = None
    all_probs: Literal[False] = False


class _PredictData(Section):
    test_ds: Names = []
    global_batch_size: Size | None = None
    micro_batch_size: Size | None = None
    num_workers: Count | None = None


class PredictConfig(Section):
    """NeMo's GPT and T5 files name the same things differently; either spelling is taken."""

    virtual_prompt_model_file: Name
    pred_file_path: Name
    language_model_path: Name | None = None
    gpt_model_file: Name | None = None
    allow_other_backbone: bool | None = None
    data_paths: Names = []
    data: _PredictData = _PredictData()
    trainer: _PredictTrainer = _PredictTrainer()
    inference: _PredictInference = _PredictInference()
    tensor_model_parallel_size: Size | Literal[-1] | None = None
    pipeline_model_parallel_size: Size | Literal[-1] | None = None
    pipeline_model_parallel_split_rank: SplitRank = None
    data_parallel_size: Size | Literal["auto"] | None = None
    max_seq_length: Size | None = None
    decoder_seq_length: Size | None = None
    num_workers: Count | None = None

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.files:
            raise SettingError("data.test_ds", "is required: the files to predict")
        return self

    @property
    def files(self) -> list[str]:
        return [*self.data_paths, *self.data.test_ds]

    def overrides(self) -> dict[str, Any]:
        """The same settings under the keys of an archive's config."""
        inference = self.inference.model_dump(exclude_unset=True, exclude={"all_probs"})
        if rows := inference.pop("batch_size", self.data.global_batch_size):
            inference.setdefault("max_batch_size", rows)
        same_name = {"allow_other_backbone", "data_parallel_size", "decoder_seq_length"}
        same_name |= {key for key in type(self).model_fields if "_model_parallel_" in key}
        model = self.model_dump(include=same_name) | {
            "language_model_path": self.language_model_path or self.gpt_model_file,
            "data.max_seq_length": self.max_seq_length,
        }
        sections = {
            "trainer": self.trainer.model_dump(include={"devices", "precision"})
            | {"accelerator": accelerator_here(self.trainer.accelerator)},
            "model": model,
            "model.inference": inference,
        }
        return {
            f"{section}.{key}": value
            for section, values in sections.items()
            for key, value in values.items()
            if value is not None and not (value == -1 and key.endswith("_size"))
        }

    def without_effect(self) -> list[str]:
        return [
            *self.changed("num_workers"),
            *(f"data.{key}" for key in self.data.changed("micro_batch_size", "num_workers")),
            *(f"trainer.{key}" for key in self.trainer.changed("num_nodes", "logger")),
        ]
