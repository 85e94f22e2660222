"""Keeping rows out of training: a share of them, and those that a parent run was scored on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron_ptune.config.specs.hold_out import HoldOut
from megatron_ptune.data.examples import Examples
from megatron_ptune.data.row_encoder import RowEncoder
from megatron_ptune.data.row_storage import input_hash
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.seeds import derive_seed

logger = get_logger(__name__)


@dataclass
class HeldOut:
    """A run's rows once some are held out, and each task's rules for that."""

    training: Examples
    validation: Examples
    rules: dict[str, list[HoldOut]]


def hold_out(
    tasks: Sequence[str], share: float, seed: int, given: Examples, validation: Examples
) -> HeldOut:
    """Split off validation rows for each task that has none. Equal inputs stay together."""
    rules, is_held = {}, np.zeros(len(given), bool)
    for task in (x for x in tasks if share and not validation.is_of(x).any()):
        if (rule := _rule_for(task, given.of(task), share, seed)) is None:
            raise UserError(
                f"model.data.validation_share: the task {task!r} has too few different training "
                "rows to share. Add rows, or leave the setting out."
            )
        rules[task] = [rule]
        is_held |= given.is_of(task) & (_keys(_inputs(given), seed) < np.uint64(rule.below or 0))
    if share and not rules:
        logger.warning("model.data.validation_share has no effect: every task has validation rows.")
    return HeldOut(given.where(~is_held), validation + given.where(is_held), rules)


class ParentsHoldOuts:
    """Keeps out of training what each task's parent held out, and a share of the new rows."""

    def __init__(
        self,
        rules: Mapping[str, Sequence[HoldOut]],
        encoders: Mapping[str, RowEncoder],
        earlier: Examples,
        files: Sequence[str],
        load: Callable[[Sequence[str]], Examples],
    ) -> None:
        """`files` are those that the parent and its own parents were trained on.

        `earlier` has those of their rows that can still be scored, and `load` gives any's inputs.
        """
        self._rules, self._encoders, self._files, self._load = rules, encoders, files, load
        self._earlier = earlier

    def hold_out(
        self, share: float, seed: int, given: Examples, validation: Examples, test: Examples
    ) -> HeldOut:
        is_scored = np.isin(_inputs(given), _inputs(validation + test))
        if count := len(given.where(is_scored).without_earlier_turns()):
            logger.warning(
                f"Not trained on, being validation or test rows: {counted(count, 'row')}."
            )
        given, earlier = given.where(~is_scored), self._earlier
        new = given.where(~np.isin(_inputs(given), _inputs(self._load(self._files))))
        # A new answer to an old input wins.
        rows = given + earlier.where(~np.isin(_inputs(earlier), _inputs(given)))
        rules, is_held, is_fair = {}, np.zeros(len(rows), bool), np.zeros(len(rows), bool)
        for task, stored in self._rules.items():
            rules[task] = own = list(filter(None, (self._bounded(x, task) for x in stored)))
            has_share = any((x.seed, x.share) == (seed, share) for x in own)
            has_rows = any(self._under(x, rows, task).any() for x in own)
            if share and not (has_share and has_rows):
                rule = _rule_for(task, new.of(task), share, seed)
                own += [rule._replace(trained_files=tuple(self._files))] if rule else []
            for rule in own:
                is_under = self._under(rule, rows, task)
                trained = self._load([x for x in self._files if x in rule.trained_files])
                is_held |= is_under
                is_fair |= is_under & ~np.isin(_inputs(rows), _inputs(trained))
            if share and not ((is_fair & rows.is_of(task)).any() or validation.is_of(task).any()):
                logger.warning(
                    f"{task!r} has no validation rows, since its parent was trained "
                    "on these inputs. To have scores, give a validation file with new ones."
                )
        return HeldOut(given.where(~is_held[: len(given)]), validation + rows.where(is_fair), rules)

    def _bounded(self, rule: HoldOut, task: str) -> HoldOut | None:
        """Returns a rule with its bound, which an earlier release's parent has to have again."""
        if rule.below is not None:
            return rule
        if not (rows := self._earlier.of(task)):
            raise UserError(
                f"Only its training files tell which rows the parent of {task!r} held out. Name "
                "them in model.data.parent_ds, or set model.data.keep_held_out=false."
            )
        below = _bound(self._keys(rule, rows, task), rule.share)
        return None if below is None else rule._replace(below=below)

    def _under(self, rule: HoldOut, rows: Examples, task: str) -> NDArray[np.bool_]:
        is_under = rows.is_of(task)
        is_under[is_under] = self._keys(rule, rows.of(task), task) < np.uint64(rule.below or 0)
        return is_under

    def _keys(self, rule: HoldOut, rows: Examples, task: str) -> NDArray[np.uint64]:
        if rule.task == task:
            return _keys(_inputs(rows), rule.seed)
        identities = (self._encoders[task].identity(dict(x.record.fields), x.row) for x in rows)
        hashes = np.array([input_hash(rule.task, x) for x in identities], np.uint64)
        return _keys(_inputs(rows, hashes), rule.seed)


def _rule_for(task: str, rows: Examples, share: float, seed: int) -> HoldOut | None:
    below = _bound(_keys(_inputs(rows), seed), share)
    return None if below is None else HoldOut(task, seed, share, below)


def _bound(keys: NDArray[np.uint64], share: float) -> int | None:
    """Returns the key that has a share of the distinct ones below it, if there are two."""
    distinct = np.unique(keys)
    if len(distinct) < 2:
        return None
    return int(distinct[min(max(1, round(share * len(distinct))), len(distinct) - 1)])


def _keys(hashes: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    # An odd multiplier reorders the hashes without merging any.
    return hashes * np.uint64(derive_seed(seed, "validation") | 1)


def _inputs(rows: Examples, hashes: NDArray[np.uint64] | None = None) -> NDArray[np.uint64]:
    """The rows of a conversation's earlier turns follow its own row, and go where that goes."""
    is_own = ~rows.column("is_earlier_turn").astype(bool)
    hashes = rows.column("input_hash") if hashes is None else hashes
    return np.asarray(hashes[is_own][is_own.cumsum() - 1])
