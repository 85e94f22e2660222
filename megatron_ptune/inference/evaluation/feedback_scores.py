"""The scores of tasks that learn from preferences or rewards, and how they stand to their start."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from megatron_ptune.inference.evaluation.measures import EVERY_ROW, Measure, means
from megatron_ptune.inference.evaluation.scoring import Scored

FEEDBACK_METRICS = {(True, 0): "reward", (False, 1): "reward_accuracy", (False, 2): "pair_accuracy"}
"""By whether a row has a reward, and how many judged answers."""

_TIE = 1e-3  # in nats: the start's own log-ratios are zero but for rounding


def feedback_metric(scored: Sequence[Scored]) -> str | None:
    """Return the main score of `feedback_measure`, if all the rows have the same one."""
    kinds = {(one.score.reward is not None, len(one.score.logprobs)) for one in scored}
    return FEEDBACK_METRICS.get(kinds.pop()) if len(kinds) == 1 else None


def feedback_measure(scored: Sequence[Scored]) -> Measure:
    """Return the measure of rows that are all rewarded, all pairs or all marked."""
    if scored[0].score.reward is not None:
        return means({"reward": [one.score.reward or 0.0 for one in scored]})
    logprobs = np.array([one.score.logprobs for one in scored])
    answers = [one.example.row.continuations for one in scored]
    ratios = logprobs - [[x.reference for x in of_a_row] for of_a_row in answers]
    if logprobs.shape[1] == 1:
        signs = np.array([2 * answer.reward - 1 for (answer,) in answers])
        return means({"reward_accuracy": _wins(signs * ratios[:, 0])})
    margins = logprobs[:, 0] - logprobs[:, 1]
    gains = _wins(ratios[:, 0] - ratios[:, 1])
    return means({"pair_accuracy": _wins(margins), "reward_accuracy": gains})


def feedback_scores(scored: Sequence[Scored]) -> dict[str, float]:
    """Return the scores of those rows that have a reward or judged answers."""
    rewarded = [one for one in scored if one.score.reward is not None]
    marked, pairs = ([x for x in scored if len(x.score.logprobs) == n] for n in (1, 2))
    scores: dict[str, float] = {}
    for rows in filter(None, (rewarded, marked, pairs)):
        scores |= feedback_measure(rows)(EVERY_ROW)
    logprobs: dict[float, list[float]] = {1: [], 0: []}
    for one in (*marked, *pairs):
        for answer, logprob in zip(one.example.row.continuations, one.score.logprobs, strict=True):
            logprobs[answer.reward].append(logprob)
    good, bad = logprobs.values()
    scores |= {"margin": fmean(good) - fmean(bad)} if good and bad else {}
    scores |= {"chosen_logprob": fmean(good)} if good else {}
    scores |= {"rejected_logprob": fmean(bad)} if bad else {}
    lengths = [x.sample_tokens for x in (*rewarded, *marked, *pairs) if x.sample_tokens is not None]
    return scores | ({"answer_tokens": fmean(lengths)} if lengths else {})


def _wins(leads: np.ndarray) -> list[float]:
    """Return 1 for each lead, 0 for each lag, and a half for a tie."""
    return [0.5 if abs(lead) < _TIE else float(lead > 0) for lead in leads]
