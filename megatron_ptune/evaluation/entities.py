"""CoNLL's entity F1, as seqeval computes it by default."""

from collections.abc import Sequence

from megatron_ptune.specs.tag_schemes import OUTSIDE, role_and_type


def entity_f1(predictions: Sequence[str], answers: Sequence[str]) -> dict[str, float]:
    """An entity counts only with its type and both its ends right."""
    predicted, true = _all_entities(predictions), _all_entities(answers)
    hits = len(predicted & true)
    return {
        "entity_f1": 2 * hits / max(1, len(predicted) + len(true)),
        "entity_precision": hits / max(1, len(predicted)),
        "entity_recall": hits / max(1, len(true)),
    }


def _all_entities(rows: Sequence[str]) -> set[tuple[int, str, int, int]]:
    return {(number, *x) for number, tags in enumerate(rows) for x in _entities(tags.split())}


def _entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each one's type, first word and last word. A tag that continues nothing starts one."""
    entities: list[tuple[str, int, int]] = []
    open_kind = None
    for place, tag in enumerate(tags):
        role, kind = role_and_type(tag)
        if role in "IE" and kind == open_kind:
            entities[-1] = (kind, entities[-1][1], place)
        elif tag != OUTSIDE:
            entities.append((kind, place, place))
        open_kind = kind if role in "BI" else None
    return entities
