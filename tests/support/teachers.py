"""Tasks with a teacher, on the tiny models."""

import json

from tests.support.models import edit_config
from tests.support.runs import make_config, records, write_rows

TEACHER_TEXT = "An apple is a fruit. A dog is an animal.\nA hammer is a tool. <|endoftext|> {x}\n"
TAUGHT = {"taskname": "kind", "objective": "distillation", "teacher_prompt": TEACHER_TEXT}
TAUGHT_TASK = TAUGHT | {
    "prompt_template": "<|VIRTUAL_PROMPT_0|>Text: {text} Kind:",
    "total_virtual_tokens": 4,
    "tokens_to_generate": 5,
}
LABELLED_TASK = TAUGHT_TASK | {
    "prompt_template": "<|VIRTUAL_PROMPT_0|>Text: {text} Kind: {label}",
    "answer_field": "label",
}


def taught_config(folder, backbone, changes=None, task=LABELLED_TASK):
    """Every third training row has no label."""
    config = make_config(folder, backbone, changes, [task])
    rows = records(11)
    for row in rows[::3]:
        del row["label"]
    write_rows(folder / "train.jsonl", rows)
    return config


def document_config(folder, backbone, text, changes=None):
    task = TAUGHT_TASK | {"teacher_prompt": text, "questions": 40}
    no_rows = {"model.data.train_ds": [], "model.data.validation_ds": []}
    return make_config(folder, backbone, no_rows | (changes or {}), [task])


def eager_to_stop(folder):
    """A random backbone would never end a question. It also gets room to be asked for one."""
    edit_config(folder, max_position_embeddings=384)
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [*range(0, 360, 9)]})
    )
    return folder
