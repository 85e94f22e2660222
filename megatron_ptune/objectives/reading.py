"""What BERT learns: a class for a text, a tag for each word, or the document that fits a query.

A target is a text, a word or a query. The loss is the sum over targets, over their global count.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ptune.batching.microbatch import Microbatch
from megatron_ptune.batching.packing import Packer
from megatron_ptune.config.task import TaskConfig
from megatron_ptune.data.rows import Labels, Row
from megatron_ptune.kernels.transfer import to_device
from megatron_ptune.objectives.base import Objective, RowScore, Work
from megatron_ptune.prompts.parts import Parts
from megatron_ptune.prompts.prompted_stage import PromptedStage
from megatron_ptune.specs.prompt import HEAD_BIAS, HEAD_WEIGHT

_SIMILARITY_SCALE = 20


class ReadingObjective(Objective):
    def __init__(self, model: PromptedStage, tasks: Sequence[TaskConfig]) -> None:
        super().__init__(model)
        self.tasks = {task.taskname: task for task in tasks}
        self._classes = {t.taskname: {x: n for n, x in enumerate(t.choice_list)} for t in tasks}

    def backward(
        self, rows: Sequence[Row], prompts: Parts, micro_rows: int, loss_scale: float = 1.0
    ) -> Tensor:
        rows = list(map(self._with_hard_negatives, rows))
        works, targets = self._divide(rows, micro_rows), sum(row.targets for row in rows)
        rankings = self._ranking_losses(rows, works, prompts)

        def loss_of(work: Work, states: Tensor) -> Tensor:
            total, outputs = 0 * states.sum(), self.read(work.rows, states, prompts)
            for index, row, output in zip(work.members, work.rows, outputs, strict=False):
                if index in rankings:
                    # It has the loss's value, and passes the cached gradient to the embeddings.
                    loss, gradient = rankings[index]
                    total = total + loss + (gradient * (output - output.detach())).sum()
                else:
                    total = total + self._class_loss(row, output)
            return total / targets

        return self._backward(works, prompts, loss_of, loss_scale)

    def score(self, rows: Sequence[Row], prompts: Parts, micro_rows: int) -> list[RowScore]:
        outputs = self._outputs(self._divide(rows, micro_rows), prompts)
        return list(map(self._score_row, rows, outputs))

    def pack(self, rows: Sequence[Row]) -> Microbatch:
        packer = Packer(self._world.device, self.model.places)
        for row in rows:
            for text, outputs in _texts(row):
                ids, start = packer.begin(row.task, None, text)
                packer.add_outputs(packer.add_text(ids[len(start) :], start), outputs)
        return packer.finish()

    def read(self, rows: Sequence[Row], states: Tensor, prompts: Parts) -> list[Tensor]:
        """For each row, [targets, classes] of logits, or [texts, hidden] of unit embeddings."""
        counts = [[len(outputs) for _, outputs in _texts(row)] for row in rows]
        results = []
        for row, own, sizes in zip(rows, states.split(list(map(sum, counts))), counts, strict=True):
            if not _marks(row).words:
                own = torch.stack([text.mean(dim=0) for text in own.split(sizes)])
            if self._ranks(row):
                results.append(F.normalize(own))
            else:
                results.append(
                    F.linear(own, prompts[row.task][HEAD_WEIGHT], prompts[row.task][HEAD_BIAS])
                )
        return results

    def labels_of(self, task: str, logits: Tensor) -> str:
        return " ".join(self.tasks[task].choice_list[n] for n in logits.argmax(dim=1).tolist())

    def _ranks(self, row: Row) -> bool:
        return self.tasks[row.task].objective == "retrieval"

    def _with_hard_negatives(self, row: Row) -> Row:
        most, marks = self.tasks[row.task].num_hard_negatives, _marks(row)
        if most is None or row.source is None:
            return row
        kept = Labels(marks.lengths[: 2 + most], (), marks.labels[: 1 + most])
        return replace(row, source=row.source[: sum(kept.lengths)], marks=kept)

    def _outputs(self, works: list[Work], prompts: Parts) -> list[Tensor]:
        def read(work: Work, states: Tensor) -> list[np.ndarray]:
            return [output.cpu().numpy() for output in self.read(work.rows, states, prompts)]

        return list(map(torch.tensor, self._for_each_row(works, prompts, read)))

    def _ranking_losses(
        self, rows: Sequence[Row], works: list[Work], prompts: Parts
    ) -> dict[int, tuple[float, Tensor]]:
        """Each query's loss, and the gradient of all those losses at its row's embeddings.

        A query is scored against its own negatives and the positives of the whole global batch. So
        all rows are first embedded without gradients, and the pass that follows replays them.
        """
        if not any(map(self._ranks, rows)):
            return {}
        outputs, results = self._outputs(works, prompts), {}
        for task in dict.fromkeys(row.task for row in rows if self._ranks(row)):
            members = [index for index, row in enumerate(rows) if row.task == task]
            embedded = [outputs[index].requires_grad_() for index in members]
            positives = torch.stack([own[1] for own in embedded])
            texts, losses = [_marks(rows[index]).labels for index in members], []
            for own, (right, *negatives) in zip(embedded, texts, strict=True):
                # The right document is no negative, though another row may have it too.
                others = [*(documents[0] for documents in texts), *negatives]
                wrong = torch.cat([positives, own[2:]])[[text != right for text in others]]
                scores = _SIMILARITY_SCALE * torch.cat([own[1:2], wrong]) @ own[0]
                losses.append(-scores.log_softmax(0)[0])
            gradients = torch.autograd.grad(losses, embedded)
            for index, loss, gradient in zip(members, losses, gradients, strict=True):
                results[index] = loss.item(), to_device(gradient.numpy(), self._world.device)
        return results

    def _class_loss(self, row: Row, logits: Tensor) -> Tensor:
        labels = np.array([self._classes[row.task][label] for label in _marks(row).labels])
        return F.cross_entropy(logits, to_device(labels, logits.device), reduction="sum")

    def _score_row(self, row: Row, output: Tensor) -> RowScore:
        if not self._ranks(row):
            loss, labels = self._class_loss(row, output), self.labels_of(row.task, output)
            return RowScore(loss.item(), row.targets, prediction=labels)
        documents, scores = _marks(row).labels, _SIMILARITY_SCALE * output[1:] @ output[0]
        # A tie counts against the right document, or equal embeddings would be a perfect score.
        ahead = [
            n for n, x in enumerate(documents) if x != documents[0] and not scores[n] < scores[0]
        ]
        best = documents[max(ahead, key=lambda n: scores[n].item(), default=0)]
        return RowScore(-scores.log_softmax(0)[0].item(), 1, prediction=best, rank=1 + len(ahead))


def _marks(row: Row) -> Labels:
    assert row.marks is not None
    return row.marks


def _texts(row: Row) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each text's ids, and the positions that are read: words' first tokens, or all real ones."""
    words = _marks(row).words
    return [(x, np.array(words) if words else np.flatnonzero(x >= 0)) for x in row.texts]
