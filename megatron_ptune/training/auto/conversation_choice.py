"""Which of a row's conversations is learned, where its answer is, and what is then not read."""

from collections.abc import Sequence
from contextlib import suppress

from megatron_ptune.data.bad_answers import is_rejected_side
from megatron_ptune.data.conversations import answered_calls, read_turns
from megatron_ptune.data.records import BadRowError, Record, plain_name
from megatron_ptune.training.auto import field_names as names
from megatron_ptune.training.auto.contents import MOST, Contents, share
from megatron_ptune.training.auto.held_out import words_in
from megatron_ptune.training.auto.survey import Survey
from megatron_ptune.training.auto.targets import find_target
from megatron_ptune.utils.errors import UserError

_READ_WITH_TURNS = ("taskname", "system", "tools", "functions", "documents", "chattemplatekwargs")
_ROWS_READ = 200


def turns_and_answer(survey: Survey, turns: list[str], given: str | None) -> tuple[str, str | None]:
    """Returns the conversation's field, and the answer's, unless its turns have the answers."""
    columns, first_row = survey.columns, survey.sample[0]
    target = None if given is None else survey.find(given, "target")
    reply = target or next((x for x in ("completion", "chosen") if x in columns), None)
    if reply is not None and _roles(first_row, reply, "assistant")[0] == "assistant":
        asking = [name for name in turns if name != reply] or list({"prompt"} & columns.keys())
        if len(asking) == 1 and are_unanswered(survey, asking[0]):
            return asking[0], reply
    if target is not None and columns[target].kind == "turns":
        return target, None
    if len(turns) > 1 and "messages" not in turns:
        raise UserError(
            "which conversation is to be learned? Name it with --target (in Python, target=): "
            f"{', '.join(turns)}."
        )
    name = "messages" if "messages" in turns else turns[0]
    if target is not None:
        return name, target
    if are_unanswered(survey, name):
        return name, find_target(survey, None, [name])
    for label in survey.outermost:
        if names.words_of(label) == {"label"} and not Contents(label, survey).marks(None):
            raise UserError(
                f"has both answered conversations and {label!r}. To learn the assistant's turns, "
                f"give --target {name} (in Python, target=). To learn {label!r}, give each "
                "conversation as one text."
            )
    return name, None


def holds_calls(survey: Survey, target: str) -> bool:
    """Returns whether the rows' answers are calls of their tools. Without tools, they are JSON."""
    rows = (row for row in survey.sample[:_ROWS_READ] if row.has(target))
    rows = (row for row in rows if row.has("tools") or row.has("functions"))
    return any(answered_calls(row, target) for row in rows)


def is_read_with_turns(name: str) -> bool:
    """Returns whether a conversation's task reads a field of this name without being told to."""
    return plain_name(name) in _READ_WITH_TURNS


def unread_fields(
    survey: Survey, name: str, target: str | None, inputs: Sequence[str]
) -> dict[str, str]:
    """Returns the fields that a conversation's task passes over, each with the reason.

    Raises a UserError if one is a text that the turns do not have, unless `inputs` are given.
    """
    unread = [x for x in survey.outermost if not is_read_with_turns(x)]
    unread = [x for x in unread if x not in (name, target)]
    for other in unread:
        if other in inputs:
            raise UserError(
                f"a conversation is read by itself, so {other!r} cannot be an input beside "
                f"{name!r}. Put it in a turn, or leave it out."
            )
        if not inputs and _is_another_text(survey, other, [name, target or name]):
            raise UserError(
                f"{other!r} is a text that the turns of {name!r} do not have, and the model would "
                f"not see it. Put it in a turn, or confirm with --inputs {name} (in Python, "
                "inputs=)."
            )
    return dict.fromkeys(unread, "is not a turn")


def _is_another_text(survey: Survey, name: str, read: Sequence[str]) -> bool:
    column = survey.columns[name]
    if column.kind != "text" or is_rejected_side(name, survey.outermost):
        return False
    if not Contents(name, survey).is_prose:
        return False
    repeated = []
    for row, cell in list(column.cells.items())[:_ROWS_READ]:
        # The turns are as Python prints them, with their line breaks spelt out.
        turns = " ".join(survey.columns[x].cells.get(row, "") for x in read).replace("\\n", " ")
        known = set(words_in(turns))
        repeated.append(share(word in known for word in words_in(cell[:500])) >= MOST)
    return share(repeated) < MOST


def are_unanswered(survey: Survey, name: str) -> bool:
    """Returns whether no conversation of a field ends with the assistant's turn."""
    return all(_roles(row, name, "user")[-1] != "assistant" for row in survey.sample[:_ROWS_READ])


def _roles(row: Record, name: str, role_of_text: str) -> list[str]:
    with suppress(BadRowError):  # training names the row
        return [turn["role"] for turn in read_turns(row, name, role_of_text)]
    return [role_of_text]
