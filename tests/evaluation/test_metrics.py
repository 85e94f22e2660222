import pytest
import sacrebleu
from rouge_score import rouge_scorer
from sklearn.metrics import accuracy_score, f1_score

from megatron_ptune.evaluation.metrics import METRICS
from megatron_ptune.objectives.objective import OBJECTIVES

PAIRS = [
    ("The Mill is a pub by the river.", "The Mill is a pub near the river."),
    ("The Mill is a pub by the river.", "The Mill is a pub near the river."),
    ("It serves cheap French food", "They are serving French food, cheaply."),
    ("", "nothing at all"),
    ("yes", "yes"),
    ("yes", "no"),
    ("no", "no"),
]


def test_metrics_equal_the_libraries_own():
    predictions, answers = map(list, zip(*PAIRS, strict=True))
    ours = {
        k: v
        for metric in map(METRICS.get, OBJECTIVES["generation"].metrics)
        for k, v in metric(predictions, answers).items()
    }
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    assert ours == pytest.approx(
        {
            "accuracy": accuracy_score(answers, predictions),
            "macro_f1": f1_score(answers, predictions, labels=list(set(answers)), average="macro"),
            "token_f1": (4 / 5 + 4 / 5 + 2 * 2 / (5 + 6) + 0 + 1 + 0 + 1) / len(PAIRS),
            "bleu": sacrebleu.corpus_bleu(predictions, [answers]).score,
        }
        | {
            f"rouge_{n}": sum(scorer.score(a, p)[f"rouge{n}"].fmeasure for p, a in PAIRS)
            / len(PAIRS)
            for n in "12L"
        }
    )


@pytest.mark.parametrize(
    ("predicted", "true", "hits", "found"),
    [
        ("B-a I-a O B-b", "B-a I-a O B-b", 2, 2),
        ("B-a O O B-a", "B-a I-a O B-b", 0, 2),
        ("I-a I-a B-a I-b", "B-a I-a O B-b", 2, 3),
        ("B-a E-a S-a S-a", "B-a I-a O B-a", 2, 3),
    ],
)
def test_entities_count_whole(predicted, true, hits, found):
    scores = METRICS["entity_f1"]([predicted], [true])
    assert list(scores.values()) == pytest.approx([2 * hits / (found + 2), hits / found, hits / 2])
