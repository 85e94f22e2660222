"""Scores of predicted answers against the true ones. Every row counts, also a repeated one."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

Texts = Sequence[str]

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _accuracy(predictions: Texts, answers: Texts) -> dict[str, float]:
    return {"accuracy": fmean(p == a for p, a in zip(predictions, answers, strict=True))}


def _macro_f1(predictions: Texts, answers: Texts) -> dict[str, float]:
    """Over the true answers: a prediction that is none of them is a miss, not a new class."""
    predicted, true = Counter(predictions), Counter(answers)
    hits = Counter(a for p, a in zip(predictions, answers, strict=True) if p == a)
    return {"macro_f1": fmean(2 * hits[a] / (predicted[a] + true[a]) for a in true)}


def _token_f1(predictions: Texts, answers: Texts) -> dict[str, float]:
    """SQuAD's: words compared without case, punctuation and articles."""

    def words(text: str) -> Counter[str]:
        return Counter(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())

    def f1(predicted: Counter[str], true: Counter[str]) -> float:
        total = predicted.total() + true.total()
        return 2 * (predicted & true).total() / total if total else 1.0

    return {"token_f1": fmean(map(f1, map(words, predictions), map(words, answers)))}


def _bleu(predictions: Texts, answers: Texts) -> dict[str, float]:
    from sacrebleu import BLEU  # slow to import

    return {"bleu": BLEU(force=True).corpus_score(predictions, [answers]).score}


def _rouge(predictions: Texts, answers: Texts) -> dict[str, float]:
    from rouge_score import rouge_scorer, tokenizers  # slow to import

    kinds = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_L": "rougeL"}
    # Left to choose its own tokenizer, the scorer logs that, which sets up the root logger.
    stemming = tokenizers.DefaultTokenizer(use_stemmer=True)
    scorer = rouge_scorer.RougeScorer(list(kinds.values()), tokenizer=stemming)
    scores = list(map(scorer.score, answers, predictions))
    return {name: fmean(score[kind].fmeasure for score in scores) for name, kind in kinds.items()}


def _entity_f1(predictions: Texts, answers: Texts) -> dict[str, float]:
    """CoNLL's: an entity counts only with its type and both its ends right."""
    predicted, true = _all_entities(predictions), _all_entities(answers)
    hits = len(predicted & true)
    return {
        "entity_f1": 2 * hits / max(1, len(predicted) + len(true)),
        "entity_precision": hits / max(1, len(predicted)),
        "entity_recall": hits / max(1, len(true)),
    }


def _all_entities(rows: Texts) -> set[tuple[int, str, int, int]]:
    return {(number, *x) for number, tags in enumerate(rows) for x in _entities(tags.split())}


def _entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each one's type, first word and last word, from IOB or IOBES tags. A bare type means I-."""
    entities: list[tuple[str, int, int]] = []
    open_kind = None
    for place, tag in enumerate(tags):
        role, kind = (tag[0], tag[2:]) if re.match("[BIES]-", tag) else ("I", tag)
        if role in "IE" and kind == open_kind:
            entities[-1] = (kind, entities[-1][1], place)
        elif tag != "O":
            entities.append((kind, place, place))
        open_kind = kind if role in "BI" and tag != "O" else None
    return entities


def ranking_metrics(ranks: Sequence[int]) -> dict[str, float]:
    return {"mrr": fmean(1 / rank for rank in ranks), "recall_at_1": fmean(x == 1 for x in ranks)}


METRICS: dict[str, Callable[[Texts, Texts], dict[str, float]]] = {
    "accuracy": _accuracy,
    "macro_f1": _macro_f1,
    "token_f1": _token_f1,
    "bleu": _bleu,
    "rouge": _rouge,
    "entity_f1": _entity_f1,
}
