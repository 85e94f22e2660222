"""Scores of predicted answers against the true ones. Every row counts, also a repeated one."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from megatron_ptune.evaluation.entities import entity_f1
from megatron_ptune.evaluation.words import RougeTokenizer, bleu_text, squad_words

Texts = Sequence[str]


def _accuracy(predictions: Texts, answers: Texts) -> dict[str, float]:
    return {"accuracy": fmean(p == a for p, a in zip(predictions, answers, strict=True))}


def _macro_f1(predictions: Texts, answers: Texts) -> dict[str, float]:
    """Over the true answers: a prediction that is none of them is a miss, not a new class."""
    predicted, true = Counter(predictions), Counter(answers)
    hits = Counter(a for p, a in zip(predictions, answers, strict=True) if p == a)
    return {"macro_f1": fmean(2 * hits[a] / (predicted[a] + true[a]) for a in true)}


def _token_f1(predictions: Texts, answers: Texts) -> dict[str, float]:
    """SQuAD's: words compared without case, punctuation and articles."""

    def f1(prediction: str, answer: str) -> float:
        predicted = Counter(squad_words(prediction, answer))
        true = Counter(squad_words(answer, answer))
        total = predicted.total() + true.total()
        return 2 * (predicted & true).total() / total if total else 1.0

    return {"token_f1": fmean(map(f1, predictions, answers))}


def _bleu(predictions: Texts, answers: Texts) -> dict[str, float]:
    from sacrebleu import BLEU  # slow to import

    predicted = list(map(bleu_text, predictions, answers))
    true = list(map(bleu_text, answers, answers))
    return {"bleu": BLEU(force=True).corpus_score(predicted, [true]).score}


def _rouge(predictions: Texts, answers: Texts) -> dict[str, float]:
    from rouge_score import rouge_scorer, tokenizers  # slow to import

    kinds = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_L": "rougeL"}
    tokenizer = RougeTokenizer(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize)
    scorer = rouge_scorer.RougeScorer(list(kinds.values()), tokenizer=tokenizer)
    scores = list(map(scorer.score, answers, predictions))
    return {name: fmean(score[kind].fmeasure for score in scores) for name, kind in kinds.items()}


def ranking_metrics(ranks: Sequence[int]) -> dict[str, float]:
    return {"mrr": fmean(1 / rank for rank in ranks), "recall_at_1": fmean(x == 1 for x in ranks)}


METRICS: dict[str, Callable[[Texts, Texts], dict[str, float]]] = {
    "accuracy": _accuracy,
    "macro_f1": _macro_f1,
    "token_f1": _token_f1,
    "bleu": _bleu,
    "rouge": _rouge,
    "entity_f1": entity_f1,
}
