"""The kind of row encoder that each task needs."""

from collections.abc import Mapping

from megatron_ptune.config.schema import ModelConfig
from megatron_ptune.config.task import Depth
from megatron_ptune.data.framing import frame_rows
from megatron_ptune.data.marking import ClassEncoder, RankingEncoder, TagEncoder
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.specs.architecture import Architecture
from megatron_ptune.tokenization.tokenizer import Tokenizer

_ENCODERS = {
    "generation": RowEncoder,
    "classification": ClassEncoder,
    "token-classification": TagEncoder,
    "retrieval": RankingEncoder,
}


def row_encoders(
    model: ModelConfig,
    tokenizer: Tokenizer,
    architecture: Architecture,
    depths: Mapping[str, Depth],
) -> dict[str, RowEncoder]:
    """`depths` has the tasks that have a prompt."""
    framing = frame_rows(model.data, tokenizer, architecture)
    return {
        task.taskname: _ENCODERS[task.objective](
            task, tokenizer, framing, depths.get(task.taskname)
        )
        for task in model.task_templates
    }
