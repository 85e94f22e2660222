"""The config for a backbone and some rows: chosen, said, and left in the run's folder to edit."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.schema import Config
from megatron_ptune.config.section import Section
from megatron_ptune.config.specs.task_request import Split
from megatron_ptune.config.specs.template import FIRST_MARKER
from megatron_ptune.config.yaml_io import load_settings
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.hub_datasets import HubDataset
from megatron_ptune.data.loading import read_records
from megatron_ptune.data.question_rows import REWARD_FUNCTION
from megatron_ptune.data.readers.file_names import SPOOL_SUFFIX, shown_name
from megatron_ptune.data.records import Problems, Record, plain_name
from megatron_ptune.data.tokenization.chat_template import read_chat_template
from megatron_ptune.data.tokenization.loading import tokenizer_folder
from megatron_ptune.model.backbone import Backbone, open_backbone
from megatron_ptune.tasks.objective import OBJECTIVES
from megatron_ptune.training.auto.given_data import features_of, files_by_split
from megatron_ptune.training.auto.method_choice import default_method
from megatron_ptune.training.auto.survey import Survey, survey_rows
from megatron_ptune.training.auto.task_choice import (
    Settings,
    TaskChooser,
)
from megatron_ptune.training.auto.teacher_choice import check_can_teach, distilling, document_task
from megatron_ptune.training.plan.job import leave_task_config
from megatron_ptune.utils.cache import cache_folder
from megatron_ptune.utils.call_arguments import is_iterable, wrong_type
from megatron_ptune.utils.errors import UserError, counted, first_few
from megatron_ptune.utils.logs import get_logger, is_first_rank
from megatron_ptune.utils.user_functions import function_file

logger = get_logger(__name__)

_EPOCHS, _MIN_STEPS, _VALIDATIONS = 3, 100, 5
_USUAL_SHARE, _LARGEST_SHARE = 0.1, 0.2
_MIN_HELD_OUT, _MAX_HELD_OUT = 100, 1000
_HEADER = "# Chosen for these rows. Edit it, then: ptune train --config THIS_FILE --restart\n"


@dataclass(frozen=True)
class ChosenConfig:
    """The settings that were chosen for some rows, and a description of them for the user."""

    settings: Settings
    """As `task.yaml` has them."""
    description: str


def leave_config(chosen: ChosenConfig, output: Path) -> Settings:
    """Say what was chosen, leave it in the run's folder, and return it as a config."""
    if is_first_rank():
        path = shlex.quote(str(leave_task_config(_HEADER, chosen.settings, output)))
        advice = f"To change it, edit and run: ptune train --config {path} --restart"
        logger.info(f"{chosen.description}\n{advice}")
    return dict(as_literal(chosen.settings))


def choose_config(
    data: Any,
    target: Any,
    inputs: Any,
    overrides: Sequence[str],
    teacher_file: str | None,
    output: Path | None = None,
    resumed: Path | None = None,
    reward: str | None = None,
) -> ChosenConfig:
    """Returns the config for some rows, with `overrides` applied. They name the backbone.

    Nothing is written, except that rows from Python go to a file under `output`, or the cache.
    `resumed` is the folder in which the run may have begun.
    """
    if not isinstance(target, str | None):
        raise wrong_type("target", target, "a field's name")
    inputs = _input_names(inputs)
    if data is None and not (target is None and inputs is None):
        raise UserError("A target or an input is a field of the data. Give data, or leave it out.")
    general = [x for x in overrides if not x.lstrip("+").startswith("model.task_templates")]
    given = load_settings(Config, {"model": {}}, general)
    backbone = open_backbone(given.model.language_model_path, given.model.language_model_revision)
    if teacher_file is not None:
        check_can_teach(backbone, reward)
    check_reward(reward)
    of_the_task = [x for x in overrides if x not in general]
    model = default_method(general, of_the_task, resumed)
    has_prompt = load_settings(Config, {"model": model}, general).model.has_prompt
    answers: list[str] = []
    if data is None:
        rows, chosen = None, document_task(Path(teacher_file or ""), chats=_chats(given, backbone))
    else:
        files = files_by_split(data, output / "data" if output else cache_folder())
        chooser = _chooser(given, backbone, files["train_ds"], data, inputs)
        rows, name = chooser.survey.rows, _task_name(chooser.survey, files["train_ds"][0])
        try:
            if teacher_file is not None:
                chosen = chooser.answers_optional(target)
            else:
                chosen = chooser.for_reward(target, reward) if reward else chooser.choose(target)
        except UserError as error:
            raise UserError(f"{first_few(chooser.survey.files)}: {error}") from None
        chosen = replace(chosen, settings={"taskname": name, **chosen.settings})
        _drop_unanswered_test(given, files, chosen.settings, needs_answers=teacher_file is None)
        answer_field = chosen.settings.get("answer_field", "")
        answers = [str(x.value(answer_field)) for x in chooser.survey.sample if x.has(answer_field)]
        model["data"] = files | default_hold_out(
            given, rows, has_validation="validation_ds" in files
        )
    task = chosen.settings
    if teacher_file is not None:
        model |= distilling(task, Path(teacher_file), answers, backbone)
    elif "prompt_template" in task and not has_prompt:
        task = task | {"prompt_template": task["prompt_template"].removeprefix(FIRST_MARKER)}
    settings = {
        "name": task["taskname"],
        "trainer": default_length(given, rows),
        "model": {"task_templates": [task]} | model,
    }
    config = load_settings(Config, as_literal(settings), overrides)
    written = _with_whole_paths(config, backbone).model_dump(mode="json", exclude_unset=True)
    return ChosenConfig(written, "\n".join(_description(config, rows, chosen.left_out)))


def check_reward(reward: str | None) -> None:
    """Raises UserError unless a reward, if one is given, is a function's name or a metric's."""
    metrics = OBJECTIVES["reward"].metrics
    if reward is not None and reward not in metrics and ":" not in reward:
        raise UserError(
            f"--reward (in Python, reward=) is {reward!r}. Give FILE.py:NAME, or one of: "
            f"{', '.join(metrics)}."
        )


def _input_names(inputs: Any) -> list[str] | None:
    if inputs is None:
        return None
    names = list(inputs) if is_iterable(inputs) and not isinstance(inputs, str) else [inputs]
    if not all(isinstance(name, str) for name in names):
        raise wrong_type("inputs", inputs, "a list of fields' names")
    if not names:
        raise UserError("--inputs (in Python, inputs=) names no field. Name some, or leave it out.")
    return names


def survey_files(given: Config, paths: Sequence[str]) -> Survey:
    """Returns the survey of some files' rows."""
    return survey_rows((shown_name(path), _records(given, [path])) for path in paths)


def task_names(survey: Survey) -> list[str]:
    """Returns the tasks that the rows name."""
    named = [column for key, column in survey.columns.items() if plain_name(key) == "taskname"]
    return sorted(named[0].values) if named else []


def _chooser(
    given: Config, backbone: Backbone, paths: list[str], data: Any, inputs: list[str] | None
) -> TaskChooser:
    survey = survey_files(given, paths)
    records, generates = partial(_records, given, paths), backbone.architecture.generates
    features, chats = [features_of(data, path) for path in paths], _chats(given, backbone)
    return TaskChooser(survey, records, features, generates, chats, inputs)


def _chats(given: Config, backbone: Backbone) -> bool:
    folder = tokenizer_folder(given.model.tokenizer, backbone.pretrained)
    return backbone.architecture.kind == "decoder" and read_chat_template(folder) is not None


def _records(given: Config, paths: Sequence[str]) -> Iterator[Record]:
    problems, data = Problems(), given.model.data
    for path in paths:
        source = FileSource(path, columns=data.columns, encoding=data.encoding)
        yield from read_records(source, (), problems, quietly=True)
    if not data.skip_bad_rows:
        problems.raise_if_any()


def _task_name(survey: Survey, file: str) -> str:
    """Returns a name that follows from the data alone, as it decides which rows are held out."""
    names = task_names(survey)
    if len(names) > 1:
        raise UserError(
            f"{shown_name(file)}: has rows of several tasks ({first_few(names)}). Give one task's "
            "rows, or write a config with a template for each."
        )
    if names:
        return names[0]
    if file.endswith(SPOOL_SUFFIX):
        return "rows"
    if (hub := HubDataset.named(file)) is not None:
        return hub.repository.rpartition("/")[2]
    stem = Path(file).name.partition(".")[0]
    return (Path(file).parent.name if stem.startswith("train") else stem) or "rows"


def _drop_unanswered_test(
    given: Config, files: dict[Split, list[str]], task: Settings, *, needs_answers: bool
) -> None:
    """Drops a test split whose labels are all -1, or are missing though the task needs them."""
    name = task.get("answer_field")
    if name is None or "test_ds" not in files:
        return
    records = _records(given, files["test_ds"])
    if not any(str(x.value(name)) != "-1" if x.has(name) else not needs_answers for x in records):
        logger.warning(f"Not used, since it has no answers: {shown_name(files.pop('test_ds')[0])}.")


def _with_whole_paths(config: Config, backbone: Backbone) -> Config:
    """Returns the config with paths that work from any directory."""
    paths = {
        "model.language_model_path": backbone.folder.lasting_name,
        "exp_manager.explicit_log_dir": str(Path(config.run_folder).expanduser().absolute()),
    }
    return with_whole_function_paths(config.with_values(paths))


def with_whole_function_paths(config: Config) -> Config:
    """Returns the config with its functions' files named so that any directory finds them."""

    def whole(section: Section, key: str) -> Any:
        name = getattr(section, key, None)
        if not (isinstance(name, str) and function_file(name)):
            return section
        return section.with_values({key: str(Path(name).expanduser().absolute())})

    tasks = tuple(whole(task, REWARD_FUNCTION) for task in config.model.task_templates)
    model = whole(config.model, "metric_function").with_values({"task_templates": tasks})
    return config.with_values({"model": model})


def default_length(given: Config, rows: int | None) -> Settings:
    """Returns the trainer's settings. A small file gets more epochs, to have enough steps."""
    if rows is None:  # they are yet to be written, and the usual epochs will do
        return {}
    trainer, per_epoch = given.trainer, math.ceil(rows / given.model.global_batch_size)
    if trainer.max_steps is not None or trainer.max_epochs is not None:
        steps = trainer.max_steps or (trainer.max_epochs or 1) * per_epoch
        return {"val_check_interval": math.ceil(steps / _VALIDATIONS)}
    interval = math.ceil(max(_MIN_STEPS, _EPOCHS * per_epoch) / _VALIDATIONS)
    return {"max_steps": interval * _VALIDATIONS, "val_check_interval": interval}


def default_hold_out(given: Config, rows: int, *, has_validation: bool) -> dict[Any, Any]:
    """Returns the share of the rows to hold out, unless there are validation rows."""
    if has_validation or given.model.data.validation_ds:
        return {}
    held = min(_MAX_HELD_OUT, max(_MIN_HELD_OUT, _USUAL_SHARE * rows))
    return {"validation_share": float(f"{min(_LARGEST_SHARE, held / rows):.2g}")}


def _description(config: Config, rows: int | None, left_out: Mapping[str, str]) -> Iterator[str]:
    model = config.model
    (task,), data = model.task_templates, model.data
    yield f"chosen for {'a document' if rows is None else counted(rows, 'row')}:"
    yield f"  method: {model.method}, objective {task.objective} (--method names another)"
    for key, value in task.model_dump(exclude_unset=True, exclude={"objective"}).items():
        shown = dict(islice(value.items(), 5)) if isinstance(value, dict) else value
        yield f"  {key}: {shown!r}{'' if shown == value else ' ...'}"
    if left_out:
        yield from (f"  left out: {name!r}, which {why}" for name, why in left_out.items())
        yield "  (--inputs FIELD,... names the fields to read)"
    held_out = f"{data.validation_share:.1%} of the rows, held out"
    if len(data.train_ds) > 1:
        yield f"  training: {first_few(list(map(shown_name, data.train_ds)), 5)}"
    if rows is not None:
        yield f"  validation: {', '.join(map(shown_name, data.validation_ds)) or held_out}"
    if data.test_ds:
        yield f"  test: {', '.join(map(shown_name, data.test_ds))}"
