"""The settings that `--teacher-prompt` adds to a run without a config."""

from collections.abc import Sequence
from pathlib import Path

from megatron_ptune.config.specs.template import FIRST_MARKER
from megatron_ptune.model.backbone import Backbone
from megatron_ptune.tasks.objectives.distillation import read_teacher_text
from megatron_ptune.training.auto.task_choice import ChosenTask, Settings
from megatron_ptune.utils.errors import UserError


def check_can_teach(backbone: Backbone, reward: str | None) -> None:
    """Raises UserError unless the run can have a teacher."""
    if not backbone.architecture.generates:
        raise UserError(f"{backbone.folder.name} writes no text, so it cannot be a teacher.")
    if reward is not None:
        raise UserError("A task learns from a teacher or from a reward. Leave one of them out.")


def document_task(path: Path, *, chats: bool) -> ChosenTask:
    """Returns the task for a document that comes with no rows."""
    task = {"taskname": path.name.partition(".")[0] or "document"}
    if chats:
        # A long answer leaves the text behind, and is cut off before it can be compared.
        return ChosenTask(task | {"user": "{question}\nAnswer in one short sentence."})
    return ChosenTask(task | {"prompt_template": FIRST_MARKER + "Question: {question}\nAnswer:"})


def distilling(task: Settings, path: Path, answers: Sequence[str], backbone: Backbone) -> Settings:
    """Returns the keys of `model` for a task whose teacher reads the text in `path`.

    `answers` is a sample of those that the rows have.
    """
    path, model = path.expanduser().absolute(), Settings()
    task = task | {"objective": "distillation", "teacher_prompt_file": str(path)}
    if "prompt_template" in task:
        text = read_teacher_text(str(path))
        gap = "\n" * max(0, 2 - (len(text) - len(text.rstrip("\n"))))  # a blank line between them
        task["prompt_template"] = task["prompt_template"].replace(FIRST_MARKER, FIRST_MARKER + gap)
        is_one_line = not any("\n" in answer.strip() for answer in answers)
        if is_one_line and not backbone.architecture.has_encoder:
            model["inference"] = {"end_strings": ["\n"]}  # a base model would go on and on
    return model | {"task_templates": [task]}
