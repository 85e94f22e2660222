"""A class for a text: a linear head on the mean of its final states."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from megatron_ptune.config.section import SettingError
from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.config.specs.prompt import HEAD_BIAS, HEAD_WEIGHT, Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template import Template
from megatron_ptune.config.specs.template_syntax import field_names
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.encoder_rows import labels_of
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.tasks.answers import check_choices
from megatron_ptune.tasks.objective import OBJECTIVES, FirstPass, RowScore
from megatron_ptune.tasks.pooling import PoolingObjective

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.tasks.outputs import Outputs


class ClassificationObjective(PoolingObjective):
    """Learns one class for each text, with a linear head."""

    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1")
    has_head = True
    unused_keys: ClassVar[tuple[str, ...]] = ("answer_format",)

    def complete(self, task: TaskConfig) -> TaskConfig:
        task = super().complete(task)
        if task.answer_field is None:
            raise SettingError("answer_field", "is missing. Name the field that has the label")
        parts = Template.of(task).parts
        inputs = [name for name in field_names(parts) if name != task.answer_field]
        if not self._takes_fields(len(inputs)):
            raise SettingError("prompt_template", "should have one {field}: the text, or the words")
        return task.with_values({"choices": task.choices or "auto"})

    def check_scorable(self, encoder: RowEncoder, examples: Examples) -> None:
        check_choices(encoder.task, examples)

    def initial_modules(
        self, task: TaskSpec, hidden_size: int, stored: tuple[TaskSpec, Prompt] | None
    ) -> Prompt:
        """Return a head of zeros, but for the classes that a stored head knows."""
        head = {
            HEAD_WEIGHT: np.zeros((len(task.choices), hidden_size), np.float32),
            HEAD_BIAS: np.zeros(len(task.choices), np.float32),
        }
        if stored is None or stored[0].objective != task.objective:
            return head
        stored_task, stored_prompt = stored
        stored_rows = {label: row for row, label in enumerate(stored_task.choices)}
        for row, label in enumerate(task.choices):
            if label in stored_rows:
                for name, array in head.items():
                    array[row] = stored_prompt[name][stored_rows[label]]
        return head

    def loss(self, outputs: "Outputs", first_pass: FirstPass) -> "Tensor":
        first, *others = self._losses(outputs, self._logits(outputs))
        return sum(others, first)

    def score(self, outputs: "Outputs") -> list[RowScore]:
        by_row = self._logits(outputs)
        losses, scores = self._losses(outputs, by_row), []
        for row, logits, loss in zip(outputs.rows, by_row, losses, strict=True):
            task = outputs.tasks[row.task]
            text, shares = self._prediction(task, logits), self._probabilities(task, logits)
            scores.append(RowScore(loss.item(), row.num_targets, None, text, shares))
        return scores

    def predict(self, outputs: "Outputs") -> list[Generation]:
        results = []
        for row, logits in zip(outputs.rows, self._logits(outputs), strict=True):
            task = outputs.tasks[row.task]
            text, probabilities = self._prediction(task, logits), self._probabilities(task, logits)
            results.append(Generation(text, [], "choice", None, probabilities, row.truncated))
        return results

    def _takes_fields(self, count: int) -> bool:
        return count > 0

    def _features(self, outputs: "Outputs") -> list["Tensor"]:
        """Return what the head reads: for each row, [targets, hidden]."""
        return outputs.mean_pooled()

    def _prediction(self, task: TaskSpec, logits: "Tensor") -> str:
        return " ".join(task.choices[index] for index in logits.argmax(dim=1).tolist())

    def _probabilities(self, task: TaskSpec, logits: "Tensor") -> dict[str, float] | None:
        shares = (logits[0] / task.choice_temperature).softmax(0)
        return dict(zip(task.choices, shares.tolist(), strict=True))

    def _logits(self, outputs: "Outputs") -> list["Tensor"]:
        logits = []
        for row, features in zip(outputs.rows, self._features(outputs), strict=True):
            head = outputs.prompts[row.task]
            logits.append(head[HEAD_BIAS].addmm(features, head[HEAD_WEIGHT].T))
        return logits

    def _losses(self, outputs: "Outputs", by_row: list["Tensor"]) -> list["Tensor"]:
        """Each row's cross-entropy, summed over its targets."""
        losses = []
        for row, logits in zip(outputs.rows, by_row, strict=True):
            choices = outputs.tasks[row.task].choices
            classes = np.array([[choices.index(label)] for label in labels_of(row).names])
            losses.append(-logits.log_softmax(1).gather(1, outputs.to_device(classes)).sum())
        return losses


OBJECTIVES.register("classification", ClassificationObjective())
