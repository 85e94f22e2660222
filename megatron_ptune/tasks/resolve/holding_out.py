"""Keeping rows out of training: a share of them, and those that a parent run was scored on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.hold_out import HoldOut
from megatron_ptune.data.examples import Examples
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.seeds import derive_seed

logger = get_logger(__name__)


@dataclass
class HeldOut:
    """A run's rows once some are held out, and each task's rules for that."""

    training: Examples
    validation: Examples
    rules: dict[str, list[HoldOut]] = field(default_factory=dict)


def hold_out(
    tasks: Sequence[str], share: float, seed: int, given: Examples, validation: Examples
) -> HeldOut:
    """Split off validation rows for each task that has none. Equal inputs stay together."""
    rules, is_held = {}, np.zeros(len(given), bool)
    for task in (x for x in tasks if share and not validation.is_of(x).any()):
        if (rule := _rule_for(given.of(task), share, seed)) is None:
            raise UserError(
                f"model.data.validation_share: the task {task!r} has too few different training "
                "rows to share. Add rows, or leave the setting out."
            )
        rules[task] = [rule]
        is_held |= _under(rules[task], given, task)
    if share and not rules:
        logger.warning("model.data.validation_share has no effect: every task has validation rows.")
    return HeldOut(given.where(~is_held), validation + given.where(is_held), rules)


def hold_out_as_before(
    parents: Mapping[str, Sequence[HoldOut]],
    share: float,
    seed: int,
    given: Examples,
    scored: tuple[Examples, Examples],
    earlier: Examples,
) -> HeldOut:
    """Keep out of training what each task's parent held out, and a share of the new rows.

    `scored` are the validation and test files' rows, and `earlier` those of the parent's own files.
    """
    validation, test = scored
    is_scored = np.isin(_inputs(given), _inputs(validation + test))
    if count := len(given.where(is_scored).without_earlier_turns()):
        logger.warning(f"Not trained on, as validation or test has them: {counted(count, 'row')}.")
    given = given.where(~is_scored)
    is_new = ~np.isin(_inputs(given), _inputs(earlier))
    rules, is_held = {}, np.zeros(len(given), bool)
    is_kept = np.zeros(len(earlier), bool)
    for task, stored in parents.items():
        rules[task] = own = list(stored)
        if share and not own and not validation.is_of(task).any():  # an earlier release stored none
            own += filter(None, [_rule_for(earlier.of(task), share, seed)])
        is_held |= _under(own, given, task)
        is_kept |= _under(own, earlier, task)
        has_rule = any((x.seed, x.share) == (seed, share) for x in own)
        has_rows = (given.is_of(task) & is_held).any() or (earlier.is_of(task) & is_kept).any()
        if share and not (has_rule and has_rows):
            own += filter(None, [_rule_for(given.where(is_new).of(task), share, seed)])
            is_held |= is_new & _under(own, given, task)
    is_kept &= ~np.isin(_inputs(earlier), _inputs(given))  # a new answer to an old input wins
    validation += earlier.where(is_kept) + given.where(is_held)
    return HeldOut(given.where(~is_held), validation, rules)


def _rule_for(rows: Examples, share: float, seed: int) -> HoldOut | None:
    distinct = np.unique(_keys(rows, seed))
    if len(distinct) < 2:
        return None
    count = min(max(1, round(share * len(distinct))), len(distinct) - 1)
    return HoldOut(seed, share, int(distinct[count]))


def _under(rules: Iterable[HoldOut], rows: Examples, task: str) -> NDArray[np.bool_]:
    is_under = np.zeros(len(rows), bool)
    for rule in rules:
        is_under |= _keys(rows, rule.seed) < np.uint64(rule.below)
    return is_under & rows.is_of(task)


def _keys(rows: Examples, seed: int) -> NDArray[np.uint64]:
    # An odd multiplier reorders the hashes without merging any.
    return _inputs(rows) * np.uint64(derive_seed(seed, "validation") | 1)


def _inputs(rows: Examples) -> NDArray[np.uint64]:
    """The rows of a conversation's earlier turns follow its own row, and go where that goes."""
    is_own = ~rows.column("is_earlier_turn").astype(bool)
    return np.asarray(rows.column("input_hash")[is_own][is_own.cumsum() - 1])
