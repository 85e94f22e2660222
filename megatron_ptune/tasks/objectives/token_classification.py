"""A tag for each word: a linear head on the final state of the word's first token."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from megatron_ptune.config.specs.generation_result import Generation
from megatron_ptune.config.specs.tag_schemes import entity_spans, has_known_scheme, may_mark_spans
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.answers import label_name
from megatron_ptune.data.encoder_rows import TextEncoder, labelled_row
from megatron_ptune.data.long_texts import overflow_at
from megatron_ptune.data.nested_cells import unfolded
from megatron_ptune.data.records import BadRowError, Record, TooLongError
from megatron_ptune.data.rows import Row, TokenizedInput
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.tasks.objectives.classification import ClassificationObjective
from megatron_ptune.utils.errors import UserError, counted

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ptune.tasks.outputs import Outputs

_TAGS_SHOWN = 12


class TagEncoder(TextEncoder):
    """Encodes words and their tags, which are lists or texts with spaces between the items."""

    def inputs(self, record: Record) -> dict[str, Any]:
        (name,) = self.input_fields
        return {name: record.words(name)}

    def answers(self, record: Record) -> list[str]:
        template = self.task.template
        tags = [label_name(tag, template) for tag in record.words(template.answer_field or "")]
        if any(tag.split() != [tag] for tag in tags):
            raise BadRowError("has a tag that is empty or has a space in it. Rename that tag.")
        return [" ".join(tags)]

    def encode(self, record: Record) -> Row:
        text, tags = self.encode_input(record), self.answers(record)[0].split()
        if len(tags) != len(text.word_positions):
            counts = f"{counted(len(text.word_positions), 'word')} and {counted(len(tags), 'tag')}"
            raise BadRowError(f"has {counts}. Give one for each word.")
        return labelled_row(self.task.name, record.origin, [text], tags)

    def encode_input(self, record: Record, room: int = 0) -> TokenizedInput:
        (name,) = self.input_fields
        words = record.words(name)
        if overflow_at(" ".join(words), self._max_length, self.tokenizer):
            raise TooLongError(
                f"is far longer than model.data.max_seq_length {self._max_length}. Split it, or "
                "raise the limit."
            )
        if self._split_at_markers:
            filled = self._filler.fill(Record(record.origin, {name: " ".join(words)}), name)
            starts = accumulate((len(word) + 1 for word in words[:-1]), initial=0)
            firsts = list(map(partial(bisect_right, filled.tracked_ends), starts))
        else:
            ids, word_numbers = self.tokenizer.encode_words(words)
            filled = self._filler.fill(record, name, {name: ids})
            firsts = [bisect_left(word_numbers, number) for number in range(len(words))]
        if not (tracked := filled.tracked):
            raise BadRowError(f"has no word in {name!r}. Fill it in.")
        ids, _ = self._fit(replace(filled, occurrences=[]), self.boundaries.encoder_closing)
        shift = len(self._input_prefix) + len(self._opening(filled))
        # A word that the tokenizer drops is read at the next token, or at the last.
        last = len(tracked) - 1
        positions = tuple(shift + tracked[min(first, last)][1] for first in firsts)
        given = unfolded(record.value(name), list)
        return TokenizedInput(
            encoder_ids=self._array(ids),
            word_positions=positions,
            words=tuple(words),
            spaced_words=given if isinstance(given, str) else " ".join(words),
            second_start=self._second_start(ids),
        )


class TokenClassificationObjective(ClassificationObjective):
    """Learns a tag for each word, with a linear head on its first token."""

    metrics = ("entity_f1", "accuracy")
    picks_one_choice = False
    row_encoder = TagEncoder
    unused_keys = ("truncate_field", "answer_format", "empty_answer")
    answers_are_words = False

    def labels_in(self, answer: str) -> list[str]:
        return answer.split()

    def metrics_of(self, task: TaskSpec) -> tuple[str, ...]:
        return self.metrics if has_known_scheme(task.choices) else ("accuracy",)

    def result_fields(self, task: TaskSpec) -> list[str]:
        return ["entities"] if has_known_scheme(task.choices) else []

    def predict(self, outputs: "Outputs") -> list[Generation]:
        """Return each row's tags with their log-probabilities, which `finish` takes."""
        return [
            replace(result, logprobs=logits.log_softmax(1).amax(1).tolist())
            for result, logits in zip(super().predict(outputs), self._logits(outputs), strict=True)
        ]

    def finish(self, task: TaskSpec, given: TokenizedInput, result: Generation) -> Generation:
        logprobs, result = result.logprobs or [], replace(result, logprobs=None)
        if not has_known_scheme(task.choices):
            return result
        text, starts, end = given.spaced_words, [], 0
        for word in given.words:
            starts.append(text.index(word, end))
            end = starts[-1] + len(word)
        entities = []
        for kind, first, last in entity_spans(result.text.split()):
            start, end = starts[first], starts[last] + len(given.words[last])
            place = {"start": start, "end": end, "start_word": first, "end_word": last + 1}
            entity = {"type": kind, "text": text[start:end], **place}
            entities.append(entity | {"probability": math.exp(sum(logprobs[first : last + 1]))})
        return replace(result, entities=entities)

    def why_unmeasured(self, task: TaskSpec) -> str | None:
        if task.validation_metric != "entity_f1" or has_known_scheme(task.choices):
            return None
        shown = ", ".join(task.choices[:_TAGS_SHOWN]) + ", ..." * (len(task.choices) > _TAGS_SHOWN)
        return (
            f"entity_f1 cannot be measured for {task.name!r}: its tags ({shown}) are not IOB, "
            "IOBES, BILOU or BMES. Write them as O, B-PER, I-PER and so on; or, if they are no "
            "entities, give the task validation_metric: accuracy."
        )

    def check_metric(self, task: TaskSpec) -> None:
        reason = self.why_unmeasured(task)
        if reason and may_mark_spans(task.choices):
            raise UserError(reason)

    def _takes_fields(self, count: int) -> bool:
        return count == 1

    def _features(self, outputs: "Outputs") -> list["Tensor"]:
        return outputs.by_row()

    def _probabilities(self, task: TaskSpec, logits: "Tensor") -> None:
        return None


OBJECTIVES.register("token-classification", TokenClassificationObjective())
