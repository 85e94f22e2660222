"""Which formats a run's tasks will export to. That is known before it trains."""

from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.formats.exporting import why_not_exportable
from megatron_ptune.formats.format import FORMATS, format_names
from megatron_ptune.training.plan.run_plan import RunPlan


def export_obstacles(plan: RunPlan, task: TaskSpec) -> dict[str, str | None]:
    """Returns, for each format of the backbone's kind, why it cannot hold the task, or None."""
    architecture, has_speech = plan.backbone.architecture, task.name in plan.prompts.external_widths
    return {
        name: why_not_exportable(name, task, architecture, has_speech=has_speech)
        for name in format_names()
        if FORMATS[name].generates == architecture.generates
    }
