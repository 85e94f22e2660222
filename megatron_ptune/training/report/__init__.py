"""`report.html`: what a run did and how well, in one file that needs no network and no script."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from statistics import median
from typing import Any

from jinja2 import Environment, StrictUndefined

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.conversations import is_turn_list
from megatron_ptune.formats.storage.stored_schema import SweepRecord
from megatron_ptune.inference.evaluation.baselines import BaselineComparison, shown, with_interval
from megatron_ptune.inference.evaluation.calibration import Calibration
from megatron_ptune.inference.evaluation.intervals import Estimate
from megatron_ptune.inference.evaluation.scoring import Scored
from megatron_ptune.inference.evaluation.teacher_scores import BASELINE_NAMES, Distilled
from megatron_ptune.training.final_scores import Comparison, FinalScores
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.training.report.charts import line_chart
from megatron_ptune.utils.logs import printable
from megatron_ptune.utils.nested import flattened

_SHOWN = 10
_CHARACTERS_SHOWN = 400
_NOT_SCORES = ("step", "tasks", "val_rows", "val_rouge", "val_changed_answers")

Line = Mapping[str, Any]


@dataclass(frozen=True)
class RunFacts:
    """The device, precision and rate of a run, which its plan does not know."""

    device: str
    precision: str
    lr: float


def render_report(
    plan: RunPlan,
    ran: RunFacts,
    lines: Sequence[Line],
    outcome: FinalScores,
    sweep: SweepRecord | None,
) -> bytes:
    """Returns the report's HTML. `lines` are those of metrics.jsonl."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"score": _score, "text": _text, "interval": _interval, "field": _field}
    template = environment.from_string((files(__name__) / "page.html").read_text("utf-8"))
    steps = [line for line in lines if "train_loss" in line]
    page = template.render(
        shown=_SHOWN,
        name=plan.output.name,
        facts=_facts(plan, ran, steps),
        charts=_charts(steps, [line for line in lines if "val_rows" in line]),
        sweep=sweep,
        sweep_chart=sweep and _sweep_chart(sweep, steps),
        tasks={name: _TaskView.of(task, outcome) for name, task in plan.prompts.tasks.items()},
    )
    return page.encode(errors="backslashreplace")


@dataclass(frozen=True)
class _TaskView:
    template: str
    standings: list[BaselineComparison]
    test: dict[str, Any]
    rows: int
    """The number of validation rows, which the fields up to `wrong_calls` describe."""
    scores: dict[str, tuple[float | None, float]]
    """Each score before and after tuning."""
    wrong: int
    confusions: list[tuple[tuple[str | None, str | None], int]]
    errors: list[Scored]
    call_faults: list[tuple[str, int]]
    wrong_calls: list[Scored]
    distilled: Distilled | None
    last_word: Comparison | None
    coverage_chart: str | None

    @staticmethod
    def of(task: TaskSpec, outcome: FinalScores) -> "_TaskView":
        comparison = outcome.on_validation.get(task.name, Comparison({}, {}, [], None))
        before, after = comparison.before, comparison.after
        wrong_calls = [one for one in comparison.wrong if _call_fault(one)]
        wrong = [one for one in comparison.wrong if not _call_fault(one)]
        pairs = Counter((one.example.answer, one.prediction) for one in wrong)
        last_word = outcome.last_word(task.name)
        calibration = None if last_word is None else last_word.calibration
        test = (outcome.test or {}).get("tasks", {}).get(task.name, {})
        return _TaskView(
            template=printable(task.template.summary),
            standings=[x for x in outcome.standings if x.task == task.name and task.is_tuned],
            test=flattened({key: x for key, x in test.items() if key != "calibration"}),
            rows=after.get("val_rows", 0),
            scores={
                _title(key): (before.get(key), x) for key, x in after.items() if _is_a_score(key)
            },
            wrong=len(wrong),
            confusions=[(pair, count) for pair, count in pairs.most_common(_SHOWN) if count > 1],
            errors=sorted(wrong, key=_ease)[:_SHOWN],
            call_faults=Counter(filter(None, map(_call_fault, wrong_calls))).most_common(),
            wrong_calls=sorted(wrong_calls, key=_ease)[:_SHOWN],
            distilled=outcome.distilled.get(task.name),
            last_word=last_word,
            coverage_chart=None if calibration is None else _coverage_chart(calibration),
        )


def _ease(scored: Scored) -> float:
    return -scored.score.loss / scored.score.targets


def _call_fault(scored: Scored) -> str | None:
    return None if scored.calls is None else scored.calls.fault


def _facts(plan: RunPlan, ran: RunFacts, steps: Sequence[Line]) -> dict[str, str]:
    facts = {
        "Backbone": plan.backbone.folder.name,
        "Method": plan.prompts.method,
        "Ran on": f"{ran.device}, {plan.placement.layout}, precision {ran.precision}",
    }
    if steps:
        seconds = sum(line["step_seconds"] for line in steps)
        rows, tokens = steps[-1]["consumed_samples"], sum(line["tokens"] for line in steps)
        facts["Training"] = (
            f"{len(steps):,} steps of {plan.loop.batch.global_size} out of "
            f"{len(plan.data.training):,} rows, with {plan.loop.optimizer} at a rate of "
            f"{ran.lr:g}, in {seconds:,.0f} s"
        )
        facts["Speed"] = (
            f"{rows / seconds:,.1f} rows/s, {tokens / seconds:,.0f} tokens/s; "
            f"{median(line['step_seconds'] for line in steps):.3g} s a step"
        )
    return facts


def _charts(steps: Sequence[Line], validations: Sequence[Line]) -> dict[str, str]:
    def points(lines: Sequence[Line], key: str) -> list[tuple[int, float]]:
        return [(line["step"], line[key]) for line in lines if line.get(key) is not None]

    if not steps:
        return {}
    curves = {"loss": {"training": points(steps, "train_loss")}}
    for name in ("reward", "answer_tokens"):
        if sampled := points(steps, f"train_{name}"):
            curves[_title(name)] = {"training": sampled}
    for key in dict.fromkeys(key for line in validations for key in line):
        if _is_a_score(key):
            curves.setdefault(_title(key), {})["validation"] = points(validations, key)
    return {title: line_chart(named, steps[-1]["step"]) for title, named in curves.items()}


def _sweep_chart(sweep: SweepRecord, steps: Sequence[Line]) -> str:
    winner = [(x["step"], x["train_loss"]) for x in steps if x["train_loss"] is not None]
    curves = {str(n): x.losses if x.is_out else winner for n, x in enumerate(sweep.candidates, 1)}
    return line_chart(curves, max((x[-1][0] for x in curves.values() if x), default=1))


def _coverage_chart(calibration: Calibration) -> str:
    points = [(100 * x.coverage, 100 * x.precision) for x in calibration.cutoffs]
    return line_chart({"accuracy": points}, 100)


def _is_a_score(key: str) -> bool:
    """Returns whether a key is charted. Baselines and savings are constant, and have a table."""
    return key not in _NOT_SCORES and not key.endswith((*BASELINE_NAMES, "_saved"))


def _title(key: str) -> str:
    return key.removeprefix("val_").replace("_", " ")


def _score(value: float | None, name: str) -> str:
    return "none" if value is None else shown(name, value)


def _interval(score: Estimate, metric: str, sign: str = "") -> str:
    return with_interval(metric, score, sign)


def _field(value: object) -> str:
    """Returns a field to show. Of a conversation, that is the last turn given to the assistant."""
    if isinstance(value, list) and is_turn_list(value):
        given = [turn["content"] for turn in value if turn["role"] != "assistant"]
        value = (given or [value[-1]["content"]])[-1]
    return _text(value)


def _text(value: object) -> str:
    text = printable(str(value))
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
