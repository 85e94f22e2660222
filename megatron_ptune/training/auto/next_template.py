"""A stored task's settings for the run that continues it, perhaps with another objective."""

import re
from collections.abc import Sequence

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.config.specs.template_syntax import spell_field
from megatron_ptune.data.bad_answers import verdict_in
from megatron_ptune.data.conversation_source import PROMPT
from megatron_ptune.data.preference_rows import LABEL_FIELD, REJECTED_FIELD
from megatron_ptune.data.question_rows import REWARD_FUNCTION
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.auto.preference_choice import conversation_field, find_preferences
from megatron_ptune.training.auto.survey import Survey
from megatron_ptune.training.auto.task_choice import Settings

_OBJECTIVE_KEY = re.compile(r"\+*model\.task_templates\W\d+\W+objective=\W?([\w-]+)")


def next_template(
    task: TaskSpec, survey: Survey | None, reward: str | None, overrides: Sequence[str]
) -> Settings:
    """Returns its settings, with those that follow from its rows left open to new ones."""
    changes = _feedback(task, survey, reward)
    for named in filter(None, map(_OBJECTIVE_KEY.match, overrides)):
        if named[1] in OBJECTIVES and named[1] != changes.get("objective"):
            changes = {"objective": named[1]}
    if changes and changes["objective"] != task.objective:
        task = OBJECTIVES[task.objective].for_export(task)
    settings = task.settings() | {"tokens_to_generate": None}
    if task.choices and ":" not in (changes.get(REWARD_FUNCTION) or ""):
        settings["choices"] = "auto"
    if changes:
        settings |= {"assistant_turns": None, "answer_only_loss": None} | changes
    old, new = task.template.answer_field, settings["answer_field"]
    if task.template.prompt_template and old and new and new != old:
        before, _, after = task.template.prompt_template.rpartition(spell_field(old))
        settings["prompt_template"] = before + spell_field(new) + after
    return {key: x for key, x in settings.items() if x is not None}


def is_another_kind(task: TaskSpec, settings: Settings) -> bool:
    """Returns whether the task needs other fields with these settings than its own rows had."""
    before, keys = task.settings(), ("objective", "answer_field", REJECTED_FIELD, LABEL_FIELD)
    return any(settings.get(key) != before.get(key) for key in keys)


def _feedback(task: TaskSpec, survey: Survey | None, reward: str | None) -> Settings:
    """Returns the keys by which a task learns from a reward, or from its rows' preferences."""
    if reward is not None:
        return {"objective": "reward", REWARD_FUNCTION: reward}
    keys = survey and OBJECTIVES[task.objective].generates and find_preferences(survey)
    if not (survey and keys):
        return {}
    learns_labels = task.choices and all(verdict_in(x) is not None for x in task.choices)
    if learns_labels and task.template.answer_field == keys.get(LABEL_FIELD):
        return {}
    # Pairs may follow marked answers, or the other way round.
    keys = dict.fromkeys((REJECTED_FIELD, LABEL_FIELD)) | keys
    if REJECTED_FIELD in task.options and keys[REJECTED_FIELD]:
        keys |= dict.fromkeys(("desirable_weight", "undesirable_weight"))
    if task.template.messages_field is not None:
        field = conversation_field(survey, keys)
        is_in_rows = field in survey.columns and field != PROMPT
        return {"answer_field": None} | keys | ({"messages_field": field} if is_in_rows else {})
    return keys
