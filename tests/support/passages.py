"""Rows that start alike: two system texts, passages under each, and questions on each passage."""

from pathlib import Path

from tests.support.runs import records, write_rows


def passage_rows(passages, questions, skip=0):
    """A passage's questions are not neighbours. Its text has about 46 tokens of a tiny model."""
    rows = records(passages * questions, skip=skip)
    for number, row in enumerate(rows):
        passage = skip + number % passages
        row["text"] = f"{'wy'[passage % 2] * 6} {'bdghkm'[passage] * 40} {row['text']}"
    return rows


def with_passages(config):
    data = config["model"]["data"]
    write_rows(Path(data["train_ds"][0]), passage_rows(3, 4))
    write_rows(Path(data["validation_ds"][0]), passage_rows(2, 3, skip=3)[:5])
    return config
