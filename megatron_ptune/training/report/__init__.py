"""`report.html`: what a run did and how well, in one file that needs no network and no script."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from statistics import median
from typing import Any

from jinja2 import Environment, StrictUndefined

from megatron_ptune.evaluation.scoring import Scored
from megatron_ptune.planning.run_plan import RunPlan
from megatron_ptune.training.report.charts import line_chart
from megatron_ptune.training.validator import Comparison
from megatron_ptune.utils.logs import printable

_SHOWN = 10
_CHARACTERS_SHOWN = 400
_NOT_SCORES = ("step", "tasks", "val_rows", "val_rouge")

Line = Mapping[str, Any]


@dataclass(frozen=True)
class RunFacts:
    """What the plan does not know."""

    device: str
    precision: str
    lr: float


def render_report(
    plan: RunPlan, ran: RunFacts, lines: Sequence[Line], comparisons: Mapping[str, Comparison]
) -> bytes:
    """`lines` are those of metrics.jsonl."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"score": _score, "text": _text}
    template = environment.from_string((files(__name__) / "page.html").read_text("utf-8"))
    steps = [line for line in lines if "train_loss" in line]
    page = template.render(
        name=plan.output.name,
        facts=_facts(plan, ran, steps),
        charts=_charts(steps, [line for line in lines if "val_rows" in line]),
        tasks={task: _TaskView.of(comparison) for task, comparison in comparisons.items()},
    )
    return page.encode(errors="backslashreplace")


@dataclass(frozen=True)
class _TaskView:
    rows: int
    scores: dict[str, tuple[float | None, float]]
    """Before and after."""
    wrong: int
    confusions: list[tuple[tuple[str | None, str | None], int]]
    errors: list[Scored]

    @staticmethod
    def of(comparison: Comparison) -> "_TaskView":
        before, after, scored = comparison.before, comparison.after, comparison.scored
        wrong = [one for one in scored if one.prediction not in (None, one.example.answer)]
        pairs = Counter((one.example.answer, one.prediction) for one in wrong)
        return _TaskView(
            rows=len(scored),
            scores={
                _title(key): (before.get(key), x)
                for key, x in after.items()
                if key not in _NOT_SCORES
            },
            wrong=len(wrong),
            confusions=[(pair, count) for pair, count in pairs.most_common(_SHOWN) if count > 1],
            errors=sorted(wrong, key=lambda one: -one.score.loss / one.score.targets)[:_SHOWN],
        )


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
            f"{len(plan.data.training):,} rows, at a rate of {ran.lr:g}, in {seconds:,.0f} s"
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
    for key in dict.fromkeys(key for line in validations for key in line):
        if key not in _NOT_SCORES:
            curves.setdefault(_title(key), {})["validation"] = points(validations, key)
    return {title: line_chart(named, steps[-1]["step"]) for title, named in curves.items()}


def _title(key: str) -> str:
    return key.removeprefix("val_").replace("_", " ")


def _score(value: float | None, name: str) -> str:
    if value is None:
        return "none"
    return f"{value:.1%}" if name == "accuracy" else f"{value:.3f}"


def _text(value: object) -> str:
    text = printable(str(value))
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
