"""How near a distilled prompt comes to its teacher, beside no prompt and the text cut short."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from megatron_ptune.data.question_rows import QUOTATION, TEACHER_PROMPT
from megatron_ptune.data.row_storage import CUT_TEXT, NO_PROMPT
from megatron_ptune.inference.evaluation.scoring import Scored, grouped
from megatron_ptune.inference.evaluation.words import squad_words
from megatron_ptune.utils.errors import counted
from megatron_ptune.utils.spreading import spread

BASELINE_NAMES = {NO_PROMPT: "no prompt", CUT_TEXT: "the text cut to the same length"}

_SAMPLES = 6
_LEAST_F1 = 2 / 3
_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,]\d+)*")

_Metrics = Callable[[Sequence[Scored]], dict[str, dict[str, Any]]]


def teacher_scores(scored: Sequence[Scored], metrics: _Metrics) -> dict[str, float]:
    """Return how near rows come to their teacher, and its own metrics where they have answers."""
    labelled = [(one, one.example.teacher) for one in scored if one.example.answers]
    theirs = [replace(one, prediction=x.answer, calls=None) for one, x in labelled if x]
    return _nearness(scored) | {
        f"teacher_{name}": value
        for each in metrics(theirs).values()
        for name, value in each.items()
        if not isinstance(value, dict)
    }


def losses_beside_no_prompt(scored: Sequence[Scored]) -> dict[str, tuple[float, float]]:
    """Return each task's KL divergence with its prompt and without, where it has both."""
    by_task = {x: _nearness(rows) for x, rows in grouped(scored, lambda x: x.row.task).items()}
    bare = f"kl_{NO_PROMPT}"
    return {
        task: (scores["kl"], scores[bare]) for task, scores in by_task.items() if bare in scores
    }


def _nearness(scored: Sequence[Scored]) -> dict[str, float]:
    """Return the scores of rows with a teacher: means over tokens, or for savings over rows."""
    taught = [(one.score, one.example.teacher) for one in scored if one.example.teacher]
    if not taught:
        return {}
    scores = _answer_agreement(scored)
    scores |= _means([(score.loss, score.agreed or 0, score.targets) for score, _ in taught])
    for name in BASELINE_NAMES:
        baseline = _means([x.baselines[name] for _, x in taught if name in x.baselines])
        scores |= {f"{key}_{name}": value for key, value in baseline.items()}
    if (gap := scores.get(f"kl_{NO_PROMPT}", 0)) > 0:
        scores["gap_closed"] = 1 - scores["kl"] / gap
    scores["tokens_saved"] = fmean(facts.tokens_saved for _, facts in taught)
    scores["cache_bytes_saved"] = fmean(facts.cache_bytes_saved for _, facts in taught)
    return scores


def _answer_agreement(scored: Sequence[Scored]) -> dict[str, float]:
    """Return how often the prompt's own answer is the teacher's, where the text changes that."""
    agreements = []
    for one in scored:
        facts, question = one.example.teacher, " ".join(map(str, _inputs(one).values()))
        if facts is None or facts.bare_answer is None or one.sample is None:
            continue
        if not answers_agree(facts.bare_answer, facts.answer, question):
            agreements.append(answers_agree(one.sample, facts.answer, question))
    if not agreements:
        return {}
    return {"answer_agreement": fmean(agreements), "changed_answers": len(agreements)}


def answers_agree(answer: str, teachers: str, question: str) -> bool:
    """Return whether two answers have the same numbers, and mostly the same other words.

    What repeats the question does not count, unless it offers a choice or is the whole answer.
    """
    our_numbers, their_numbers, given = (
        set(_NUMBER.findall(x)) for x in (answer, teachers, question)
    )
    if our_numbers - their_numbers or their_numbers - our_numbers - given:
        return False
    ours, theirs, asked = (set(squad_words(x, teachers)) for x in (answer, teachers, question))
    if "or" in asked and (ours - theirs) & asked and (theirs - ours) & asked:
        return False
    if theirs - asked:
        ours, theirs = ours - asked, theirs - asked
    return 2 * len(ours & theirs) >= _LEAST_F1 * (len(ours) + len(theirs))


def _inputs(scored: Scored) -> dict[str, Any]:
    fields = scored.example.record.fields
    return {key: x for key, x in fields.items() if key not in (TEACHER_PROMPT, QUOTATION)}


def sample_answers(scored: Sequence[Scored]) -> list[dict[str, Any]]:
    """Return a few inputs of each task, each with the teacher's answer and the prompt's."""
    by_task = grouped([x for x in scored if x.sample is not None], lambda x: x.row.task)
    return [
        {"input": _inputs(one), "teacher": one.example.teacher.answer, "prompt": one.sample}
        for rows in by_task.values()
        for one in spread(rows, _SAMPLES)
        if one.example.teacher
    ]


@dataclass(frozen=True)
class Distilled:
    """How near one task's prompt comes to its teacher, on some rows of one split."""

    task: str
    split: str
    rows: int
    scores: Mapping[str, float]
    samples: Sequence[Mapping[str, Any]]

    @property
    def table(self) -> list[tuple[str, float, float]]:
        """The KL divergence and the agreement of each baseline, and last of the prompt."""
        suffixes = {title: f"_{name}" for name, title in BASELINE_NAMES.items()}
        return [
            (title, self.scores[f"kl{suffix}"], self.scores[f"agreement{suffix}"])
            for title, suffix in (suffixes | {"the distilled prompt": ""}).items()
            if f"kl{suffix}" in self.scores
        ]

    @property
    def verdict(self) -> str:
        *baselines, (_, ours, _) = self.table
        unbeaten = [title for title, kl, _ in baselines if not ours < kl]
        return f"Distillation did not beat {' or '.join(unbeaten)}." if unbeaten else ""

    @property
    def lead(self) -> str:
        if "answer_agreement" not in self.scores:
            return "The text changes no finished answer, so none shows what was learned."
        changed = counted(int(self.scores["changed_answers"]), f"{self.split} row")
        return (
            f"Its own answer agrees with the teacher's on {self.scores['answer_agreement']:.0%} of "
            f"the {changed} where the text changes the answer."
        )

    @property
    def savings(self) -> str:
        tokens, size = self.scores["tokens_saved"], self.scores["cache_bytes_saved"] / 1e6
        return f"Each request saves {tokens:,.0f} tokens and {size:,.1f} MB of KV cache."

    @property
    def summary(self) -> str:
        *baselines, (_, kl, agreement) = self.table
        against = " and ".join(
            f"{x:.3f} ({share:.1%}) for {title}" for title, x, share in baselines
        )
        return (
            f"{self.task}: {self.lead} KL from the teacher "
            f"{kl:.3f} (agreement {agreement:.1%}) on "
            f"{counted(self.rows, f'{self.split} row')}, against {against}. {self.savings} "
            f"{self.verdict}"
        ).rstrip()


def distilled_by_task(split: str, scored: Sequence[Scored]) -> dict[str, Distilled]:
    """Return the results of each task whose rows have a teacher."""
    taught = [one for one in scored if one.example.teacher]
    return {
        task: Distilled(task, split, len(rows), _nearness(rows), sample_answers(rows))
        for task, rows in grouped(taught, lambda example: example.row.task).items()
    }


def _means(rows: Sequence[tuple[float, int, int]]) -> dict[str, float]:
    if not rows:
        return {}
    divergence, agreed, targets = map(sum, zip(*rows, strict=True))
    return {"kl": divergence / targets, "agreement": agreed / targets}
