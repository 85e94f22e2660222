"""`ptune prompts list`, `merge` and `remove`."""

import json
import logging
from argparse import Namespace
from pathlib import Path

from megatron_ptune.utils.atomic import refuse_to_replace
from megatron_ptune.utils.errors import counted
from megatron_ptune.utils.logs import printable

logger = logging.getLogger(__name__)


def list_prompts(options: Namespace) -> None:
    from megatron_ptune.config.yaml_io import to_yaml
    from megatron_ptune.storage.archive import read_archive
    from megatron_ptune.storage.editing import describe_tasks

    archive = read_archive(options.archive)
    tasks = describe_tasks(archive)
    if options.show_config:
        print(to_yaml(archive.config), end="")
    elif options.json:
        print(
            json.dumps(
                {"backbone": archive.backbone.model_dump(exclude={"config"}), "tasks": tasks},
                indent=1,
            )
        )
    else:
        print(
            printable(
                f"backbone: {archive.backbone.name} ({archive.backbone.fingerprint or 'imported'})"
            )
        )
        for task in tasks:
            scores = [f", {k} {v:.4g}" for k, v in task["validation"].items() if v is not None]
            summary = f"{task['method']}, {counted(task['virtual_tokens'], 'virtual token')}"
            print(printable(f"{task['task']}: {summary}, step {task['step']}{''.join(scores)}"))
            print(f"  {task['template']!r}")


def merge_prompts(options: Namespace) -> None:
    from megatron_ptune.storage.archive import write_archive
    from megatron_ptune.storage.editing import merge_archives

    archive = merge_archives(options.archives)
    write_archive(free_output(options), archive)
    logger.info(f"wrote {options.output} with {', '.join(archive.tasks)}")


def remove_prompts(options: Namespace) -> None:
    from megatron_ptune.storage.archive import read_archive, write_archive
    from megatron_ptune.storage.editing import without_tasks

    archive = without_tasks(read_archive(options.archive), options.tasks)
    write_archive(free_output(options), archive)
    logger.info(f"wrote {options.output} with {', '.join(archive.tasks)}")


def free_output(options: Namespace) -> Path:
    path = Path(options.output).expanduser()
    refuse_to_replace(path, force=options.force)
    return path
