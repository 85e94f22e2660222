"""Any number of labels for a text: a yes or no for each, from one linear head."""

import json
from typing import TYPE_CHECKING

import numpy as np

from megatron_ptune.config.section import SettingError
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.answers import label_name
from megatron_ptune.data.encoder_rows import TextEncoder, labelled_row, labels_of
from megatron_ptune.data.nested_cells import unfolded
from megatron_ptune.data.records import Record, to_json
from megatron_ptune.data.rows import Row
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.objectives.classification import ClassificationObjective

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.tasks.outputs import Outputs


class MultiLabelEncoder(TextEncoder):
    """Encodes rows with any number of labels, as a list or as a text with commas."""

    def answers(self, record: Record) -> list[str]:
        return [to_json(self._labels(record))]

    def encode(self, record: Record) -> Row:
        texts = [self.encode_input(record)]
        return labelled_row(self.task.name, record.origin, texts, self._labels(record))

    def _labels(self, record: Record) -> list[str]:
        template = self.task.template
        name = template.answer_field or ""
        is_a_list = isinstance(unfolded(record.value(name), list), list)
        given = record.texts(name) if is_a_list else record.text(name).split(",")
        return sorted({label_name(label.strip(), template) for label in given if label.strip()})


class MultiLabelObjective(ClassificationObjective):
    """Learns any number of labels for each text, with a linear head."""

    metrics = ("label_f1", "accuracy")
    picks_one_choice = False
    row_encoder = MultiLabelEncoder
    unused_keys = ("empty_answer",)
    answers_are_words = False

    def complete(self, task: TaskConfig) -> TaskConfig:
        if task.answer_format == "any_of":
            raise SettingError("answer_format", f"is not for {task.objective}. Leave it out")
        return super().complete(task).with_values({"answer_format": "json"})

    def labels_in(self, answer: str) -> list[str]:
        return list(json.loads(answer))

    def _prediction(self, task: TaskSpec, logits: "Tensor") -> str:
        pairs = zip(task.choices, logits[0].tolist(), strict=True)
        return to_json(sorted(label for label, logit in pairs if logit > 0))

    def _probabilities(self, task: TaskSpec, logits: "Tensor") -> dict[str, float]:
        return dict(zip(task.choices, logits[0].sigmoid().tolist(), strict=True))

    def _losses(self, outputs: "Outputs", by_row: list["Tensor"]) -> list["Tensor"]:
        """Each row's binary cross-entropy, summed over the labels."""
        from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

        losses = []
        for row, logits in zip(outputs.rows, by_row, strict=True):
            choices, labels = outputs.tasks[row.task].choices, labels_of(row).names
            truth = np.array([[choice in labels for choice in choices]], np.float32)
            losses.append(cross_entropy(logits, outputs.to_device(truth), reduction="sum"))
        return losses


OBJECTIVES.register("multi-label-classification", MultiLabelObjective())
