"""The log-probabilities of given tokens, and of the likeliest ones in their places."""

from torch import Tensor

from megatron_ptune.inference.step_output import ScoredToken
from megatron_ptune.kernels.loss import VocabularyShard, score_tokens


def scored(log_probabilities: Tensor, ids: Tensor, top: int) -> list[ScoredToken]:
    own = log_probabilities.gather(1, ids[:, None])[:, 0].tolist()
    best = log_probabilities.topk(min(top, log_probabilities.shape[1]))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    likeliest = [list(zip(*pair, strict=True)) for pair in pairs]
    return list(map(ScoredToken, ids.tolist(), own, likeliest))


def score_labels(
    head: VocabularyShard, states: Tensor, labels: Tensor, top: int
) -> list[ScoredToken]:
    if not top:  # the logits can then stay split over TP
        losses, _ = score_tokens(head, states, labels)
        return list(map(ScoredToken, labels.tolist(), (-losses).tolist()))
    tokens = []
    for chunk in head.chunks(labels):
        tokens += scored(head.whole_logits(states[chunk]).log_softmax(dim=1), labels[chunk], top)
    return tokens
