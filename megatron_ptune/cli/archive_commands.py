"""`ptune prompts list`, `merge`, `remove` and `rename`."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_ptune.cli.output import print_result
from megatron_ptune.config.yaml_io import to_yaml
from megatron_ptune.formats.storage.archive import (
    Archive,
    archive_path,
    read_archive,
    write_archive,
)
from megatron_ptune.formats.storage.archive_editing import (
    describe_config,
    describe_tasks,
    merge_archives,
    with_task_renamed,
    without_tasks,
)
from megatron_ptune.formats.storage.overwriting import FilesInUse, check_archive_output
from megatron_ptune.formats.storage.private_texts import text_of
from megatron_ptune.inference.loading.files_in_use import files_behind
from megatron_ptune.utils.errors import counted
from megatron_ptune.utils.logs import get_logger, printable
from megatron_ptune.utils.permissions import readers_of

logger = get_logger(__name__)


def list_prompts(options: Namespace) -> None:
    """Run `ptune prompts list`."""
    archive = read_archive(options.archive)
    backbone, tasks = archive.backbone, describe_tasks(archive)
    if options.show_config:
        print_result(to_yaml(describe_config(archive)).removesuffix("\n"))
    elif options.json:
        listing = {"backbone": backbone.model_dump(exclude={"config"}), "tasks": tasks}
        print_result(json.dumps(listing, indent=1))
    else:
        print_result(printable(f"backbone: {backbone.name} ({backbone.fingerprint or 'imported'})"))
        for task in tasks:
            print_result(printable(_summary(task)))
            print_result(f"  {task['template']!r}")


def merge_prompts(options: Namespace) -> None:
    """Run `ptune prompts merge`."""
    _write(merge_archives(options.archives), options.archives, options)


def remove_prompts(options: Namespace) -> None:
    """Run `ptune prompts remove`."""
    _write(without_tasks(read_archive(options.archive), options.tasks), [options.archive], options)


def rename_prompt(options: Namespace) -> None:
    """Run `ptune prompts rename`."""
    archive = with_task_renamed(read_archive(options.archive), options.task, options.name)
    _write(archive, [options.archive], options)


def _summary(task: dict[str, Any]) -> str:
    facts = [
        task["method"],
        counted(task["virtual_tokens"], "virtual token"),
        f"step {task['step']}",
    ]
    facts += [f"{key} {x:.4g}" for key, x in task["validation"].items() if x is not None]
    return f"{task['task']}: {', '.join(facts)}"


def _write(archive: Archive, sources: Sequence[str], options: Namespace) -> None:
    """Write an archive, no more readable than its sources. With --force it may replace one."""
    paths, output = list(map(archive_path, sources)), Path(options.output).expanduser()
    in_use = FilesInUse()
    if output.exists():  # or else there is no need to read them again
        for path in paths:
            in_use |= files_behind(read_archive(path), path)
    check_archive_output(output, in_use, force=options.force)
    write_archive(output, archive, readers_of(paths, output.parent))
    logger.info(f"wrote {options.output} with {', '.join(archive.tasks)}")
    if private := [name for name, task in archive.tasks.items() if text_of(task)]:
        logger.info(f"like its source, it holds the teacher's text of {', '.join(private)}")
