"""`ptune push`: an archive and its model card, in one commit to the hub."""

import json
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import Environment, StrictUndefined

from megatron_ptune.formats.config_files.lasting_settings import lasting_settings
from megatron_ptune.formats.storage.archive import (
    ARCHIVE_NAME,
    Archive,
    archive_path,
    read_archive,
    write_archive,
)
from megatron_ptune.formats.storage.private_texts import split_off_texts
from megatron_ptune.tasks.resolve.splits import SPLIT_NAMES
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.hub import explained_hub_errors, hub_name
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.text_files import read_json_object

logger = get_logger(__name__)


def push_archive(path: str, repository: str, *, public: bool) -> str:
    """Uploads an archive, and returns the `hf://` name of that very commit."""
    from huggingface_hub import CommitOperationAdd, HfApi  # slow to import

    archive, hub = _shareable(read_archive(path)), HfApi()
    repository = hub_name(repository) or repository
    with TemporaryDirectory() as scratch, explained_hub_errors(repository):
        repository = hub.create_repo(repository, private=not public, exist_ok=True).repo_id
        is_private = hub.repo_info(repository).private
        if not (public or is_private):
            raise UserError(f"{repository} is public. Add --public, or name another repository.")
        if public and is_private:
            logger.warning(f"{repository} was private, and stays so. Its settings can open it.")
        write_archive(Path(scratch, ARCHIVE_NAME), archive)
        card = _model_card(archive, repository, _test_scores(archive_path(path), archive))
        operations = [
            CommitOperationAdd(ARCHIVE_NAME, Path(scratch, ARCHIVE_NAME)),
            CommitOperationAdd("README.md", card.encode(errors="backslashreplace")),
        ]
        commit = hub.create_commit(repository, operations, commit_message="Upload tuned tasks")
    if archive.backbone.name.startswith("./"):
        logger.warning("The backbone is a folder of yours, so loading needs --backbone.")
    return f"hf://{repository}@{commit.oid}"


def _shareable(archive: Archive) -> Archive:
    """Returns it without private texts, local paths, or settings that quote rows."""
    settings = lasting_settings(archive.provenance)
    settings["model"] = settings.get("model", {}) | {"task_templates": []}
    tasks, backbone = {}, archive.backbone
    for name, task in archive.tasks.items():
        rules = tuple(x._replace(trained_files=()) for x in task.tuning.hold_outs)
        unnamed = {"hold_outs": rules, **dict.fromkeys(map(str, SPLIT_NAMES), ())}
        tasks[name] = replace(task, tuning=task.tuning.model_copy(update=unnamed))
    if Path(backbone.name).is_absolute():
        backbone = backbone.model_copy(update={"name": f"./{Path(backbone.name).name}"})
    return split_off_texts(replace(archive, backbone=backbone, tasks=tasks, provenance=settings))[0]


def _test_scores(path: Path, archive: Archive) -> dict[str, dict[str, Any]]:
    """Returns each task's scores on test rows, if the archive lies in the run that has them."""
    results = path.with_name("test.json")
    is_in_its_run = path.name == ARCHIVE_NAME and results.is_file()
    by_task = read_json_object(results).get("tasks", {}) if is_in_its_run else {}
    return {name: by_task.get(name, {}) for name in archive.tasks}


def _model_card(archive: Archive, repository: str, test: dict[str, dict[str, Any]]) -> str:
    scores = {}
    for name, task in archive.tasks.items():
        validation = {key.removeprefix("val_"): x for key, x in task.tuning.validation.items()}
        by_split = {"validation": validation, "test": test[name]}
        scores[name] = {
            split: {key: x for key, x in values.items() if isinstance(x, int | float)}
            for split, values in by_split.items()
        }
    environment = Environment(undefined=StrictUndefined, trim_blocks=True)
    environment.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)
    card = environment.from_string((files(__name__) / "card.md.jinja").read_text("utf-8"))
    return card.render(
        repository=repository,
        backbone=archive.backbone.name.removeprefix("./"),
        is_on_the_hub=not archive.backbone.name.startswith("./"),
        tasks=archive.tasks,
        scores=scores,
    )
