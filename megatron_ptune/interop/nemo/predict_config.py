"""The file of NeMo's inference keys that `ptune predict --config` reads."""

import math
from typing import Any, Literal, Self

from pydantic import model_validator

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.section import Count, Name, Names, Section, SettingError, Size, SplitRank
from megatron_ptune.interop.nemo.training_config import accelerator_here
from megatron_ptune.parallel.environment import launched_ranks
from megatron_ptune.specs.layout import Layout

_AS_SAVED = -1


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
    test_ds: Names = ()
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
    data_paths: Names = ()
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
        """The same settings under the keys that `load` takes."""
        inference = self.inference.model_dump(exclude_unset=True, exclude={"all_probs"})
        batch_size = inference.pop("batch_size", self.data.global_batch_size)
        inference.setdefault("max_batch_size", batch_size)
        values = {
            "trainer.devices": self.trainer.devices,
            "trainer.precision": self.trainer.precision,
            "trainer.accelerator": accelerator_here(self.trainer.accelerator),
            "model.language_model_path": self.language_model_path or self.gpt_model_file,
            "model.allow_other_backbone": self.allow_other_backbone,
            "model.pipeline_model_parallel_split_rank": self.pipeline_model_parallel_split_rank,
            "model.data_parallel_size": self.data_parallel_size,
            "model.decoder_seq_length": self.decoder_seq_length,
            "model.data.max_seq_length": self.max_seq_length,
        }
        values |= {f"model.inference.{key}": value for key, value in inference.items()}
        values |= {key: size for key, size in self._parallel_sizes.items() if size != _AS_SAVED}
        return {key: value for key, value in values.items() if value is not None}

    @property
    def wants_saved_layout(self) -> bool:
        return _AS_SAVED in self._parallel_sizes.values()

    def layout_overrides(self, saved: Layout) -> dict[str, int]:
        """The backbone's saved sizes where they are asked for, if there are ranks for that."""
        sizes = {}
        for (key, size), saved_size in zip(
            self._parallel_sizes.items(), (saved.tensor, saved.pipeline), strict=True
        ):
            sizes[key] = saved_size if size == _AS_SAVED else size or 1
        ranks = launched_ranks() or self.trainer.devices or 1
        return sizes if ranks % math.prod(sizes.values()) == 0 else {}

    @property
    def _parallel_sizes(self) -> dict[str, int | None]:
        return {
            "model.tensor_model_parallel_size": self.tensor_model_parallel_size,
            "model.pipeline_model_parallel_size": self.pipeline_model_parallel_size,
        }

    def without_effect(self) -> list[str]:
        return [
            *self.changed("num_workers"),
            *(f"data.{key}" for key in self.data.changed("micro_batch_size", "num_workers")),
            *(f"trainer.{key}" for key in self.trainer.changed("num_nodes", "logger")),
        ]
