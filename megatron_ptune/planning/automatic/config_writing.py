"""The config for a backbone and some rows: chosen, said, and left in the run's folder to edit."""

import math
import shlex
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

from megatron_ptune.backbones.backbone import open_backbone
from megatron_ptune.config.interpolation import as_literal
from megatron_ptune.config.schema import Config
from megatron_ptune.config.yaml_io import load_settings, to_yaml
from megatron_ptune.data.file_sources import FileSource
from megatron_ptune.data.loading import read_records
from megatron_ptune.data.readers.file_names import shown_name
from megatron_ptune.data.records import Problems, Record, plain_name
from megatron_ptune.planning.automatic.given_data import features_of, files_by_split
from megatron_ptune.planning.automatic.survey import Survey, survey_rows
from megatron_ptune.planning.automatic.task_choice import Settings, TaskChooser
from megatron_ptune.pretrained.tokenizer_files import tokenizer_folder
from megatron_ptune.tokenization.chat_template import read_chat_template
from megatron_ptune.utils.atomic import explained_write_errors, write_atomically
from megatron_ptune.utils.call_arguments import wrong_type
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger, is_first_rank

logger = get_logger(__name__)

_EPOCHS, _FEWEST_STEPS, _VALIDATIONS = 3, 100, 5
_USUAL_SHARE, _LARGEST_SHARE = 0.1, 0.2
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 100, 1000
_HEADER = "# Chosen for these rows. Edit it, then: ptune train --config THIS_FILE --restart\n"


def config_for_data(data: Any, target: Any, output: Path, overrides: Sequence[str]) -> Any:
    """`overrides` name the backbone and the run's folder. The config has them applied."""
    if not isinstance(target, str | None):
        raise wrong_type("target", target, "a field's name")
    general = [x for x in overrides if not x.lstrip("+").startswith("model.task_templates")]
    given = load_settings(Config, {"model": {}}, general)
    backbone = open_backbone(given.model.language_model_path, given.model.language_model_revision)
    files = files_by_split(data, output / "data")
    name = shown_name(files["train_ds"][0])

    def records(paths: Sequence[str] = files["train_ds"]) -> Iterator[Record]:
        problems = Problems()
        for path in paths:
            source = FileSource(path, columns=given.model.data.columns)
            yield from read_records(source, (), problems, quietly=True)
        if not given.model.data.skip_bad_rows:
            problems.raise_if_any()

    survey, architecture = survey_rows(records()), backbone.architecture
    if not survey.rows:
        raise UserError(f"{name}: has no rows. Name a file that has some.")
    is_decoder = architecture.generates and not architecture.has_encoder
    chats = is_decoder and read_chat_template(
        tokenizer_folder(given.model.tokenizer, backbone.folder)
    )
    features = features_of(data, files["train_ds"][0])
    chooser = TaskChooser(name, survey, records, features, architecture.generates, bool(chats))
    task = {"taskname": _task_name(survey, output, name)} | chooser.choose(target)
    if not _has_answers(next(records(files.get("test_ds", ())), None), task):
        files.pop("test_ds", None)

    settings = {
        "name": task["taskname"],
        "trainer": _length(given, survey.rows),
        "model": {
            "virtual_prompt_style": "deep-prompt-tuning",
            "task_templates": [task],
            "data": files | _hold_out(given, survey.rows, "validation_ds" in files),
        },
    }
    config = load_settings(Config, as_literal(settings), overrides)
    whole_paths = {
        "model.language_model_path": backbone.folder.lasting_name,
        "exp_manager.explicit_log_dir": str(output.absolute()),
    }
    chosen = config.with_values(whole_paths).model_dump(mode="json", exclude_unset=True)
    if is_first_rank():
        path = _leave(_HEADER + to_yaml(chosen), output)
        logger.info("\n".join(_description(config, survey, path)))
    return as_literal(chosen)


def _task_name(survey: Survey, output: Path, file: str) -> str:
    names = next(
        (x.values for key, x in survey.columns.items() if plain_name(key) == "taskname"), ()
    )
    if len(names) > 1:
        raise UserError(
            f"{file}: has rows of several tasks ({', '.join(sorted(names)[:5])}). Give one task's "
            "rows, or write a config with a template for each."
        )
    return next(iter(names), output.absolute().name or "task")


def _has_answers(first_row: Record | None, task: Settings) -> bool:
    """A published test split often has no labels, or -1 in their place."""
    name = task.get("answer_field")
    if first_row is None or name is None:
        return first_row is not None
    return first_row.has(name) and str(first_row.value(name)) != "-1"


def _length(given: Config, rows: int) -> Settings:
    """A few epochs of a small file are too few steps to learn from."""
    trainer, per_epoch = given.trainer, math.ceil(rows / given.model.global_batch_size)
    if trainer.max_steps is not None or trainer.max_epochs is not None:
        steps = trainer.max_steps or (trainer.max_epochs or 1) * per_epoch
        return {"val_check_interval": math.ceil(steps / _VALIDATIONS)}
    interval = math.ceil(max(_FEWEST_STEPS, _EPOCHS * per_epoch) / _VALIDATIONS)
    return {"max_steps": interval * _VALIDATIONS, "val_check_interval": interval}


def _hold_out(given: Config, rows: int, has_validation: bool) -> dict[Any, Any]:
    if has_validation or given.model.data.validation_ds:
        return {}
    held = min(_MOST_HELD_OUT, max(_FEWEST_HELD_OUT, _USUAL_SHARE * rows))
    return {"validation_share": float(f"{min(_LARGEST_SHARE, held / rows):.2g}")}


def _leave(text: str, folder: Path) -> Path:
    """One that is there already may have been edited, and is never replaced."""
    content = text.encode(errors="backslashreplace")
    paths = (folder / ("task.yaml" if n == 1 else f"task-{n}.yaml") for n in count(1))
    with explained_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        path = next(x for x in paths if not x.exists() or x.read_bytes() == content)
    write_atomically(path, content)
    return path


def _description(config: Config, survey: Survey, path: Path) -> Iterator[str]:
    model = config.model
    (task,), data = model.task_templates, model.data
    yield f"chosen for {counted(survey.rows, 'row')}:"
    yield f"  method: {model.method}, objective {task.objective}"
    for key, value in task.model_dump(exclude_unset=True, exclude={"objective"}).items():
        shown = dict(islice(value.items(), 5)) if isinstance(value, dict) else value
        yield f"  {key}: {shown!r}{'' if shown == value else ' ...'}"
    held_out = f"{data.validation_share:.1%} of the rows, held out"
    yield f"  validation: {', '.join(map(shown_name, data.validation_ds)) or held_out}"
    if data.test_ds:
        yield f"  test: {', '.join(map(shown_name, data.test_ds))}"
    yield f"To change it, edit and run: ptune train --config {shlex.quote(str(path))} --restart"
