"""A script that tokenises a folder's training rows as PEFT's examples do, with `datasets.map`."""

import sys
from pathlib import Path

import datasets
from transformers import AutoTokenizer

_IGNORED = -100


def main(backbone: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(backbone)
    file, cache = str(folder / "training.jsonl"), str(folder / "datasets")
    rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=cache)
    *_, given, answer = rows.column_names

    def tokenise(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        """The tokenizer's own threads use every core."""
        inputs = tokenizer([f"Text: {text} Label:" for text in batch[given]]).input_ids
        answers = tokenizer([f" {text}{tokenizer.eos_token}" for text in batch[answer]]).input_ids
        pairs = list(zip(inputs, answers, strict=True))
        return {
            "input_ids": [first + second for first, second in pairs],
            "labels": [[_IGNORED] * len(first) + second for first, second in pairs],
        }

    rows.map(tokenise, batched=True, remove_columns=rows.column_names)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
