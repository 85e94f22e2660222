"""The commands and their flags."""

import argparse
import json
from collections.abc import Sequence
from typing import NoReturn

from megatron_ptune.cli import commands
from megatron_ptune.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="ptune", description="Teach a frozen language model new tasks.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    train = subparsers.add_parser("train", help="tune the prompts that a config describes")
    train.add_argument("--config", required=True, metavar="FILE", help="a YAML config")
    train.add_argument("--restart", action="store_true", help="set the folder's old run aside")
    _add_overrides(train)
    train.set_defaults(command=commands.train)

    _add_prompts_commands(subparsers.add_parser("prompts", help="manage an archive's tasks"))

    # argparse takes positionals in one run only, and overrides may stand anywhere.
    options, rest = parser.parse_known_args(arguments)
    if strays := [word for word in rest if word.startswith("-") or "overrides" not in options]:
        parser.error(f"unrecognised arguments: {' '.join(strays)}")
    if "overrides" in options:
        options.overrides += rest
        if options.backbone is not None:
            path = json.dumps(options.backbone, ensure_ascii=False)
            options.overrides.append(f"model.language_model_path={path}")
    return options


def _add_prompts_commands(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True, metavar="ACTION")

    listing = subparsers.add_parser("list", help="show the tasks, without loading a model")
    listing.add_argument("archive")
    form = listing.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="as one JSON object")
    form.add_argument("--show-config", action="store_true", help="the archive's config instead")
    listing.set_defaults(command=commands.list_prompts)

    merge = subparsers.add_parser("merge", help="join archives that have the same backbone")
    merge.add_argument("archives", nargs="+", metavar="archive")
    merge.set_defaults(command=commands.merge_prompts)

    remove = subparsers.add_parser("remove", help="write an archive without some tasks")
    remove.add_argument("archive")
    remove.add_argument("tasks", nargs="+", metavar="task")
    remove.set_defaults(command=commands.remove_prompts)

    for writer in (merge, remove):
        writer.add_argument("--output", required=True, metavar="ARCHIVE")
        writer.add_argument("--force", action="store_true", help="replace the output if it exists")


def _add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backbone", metavar="PATH", help="sets model.language_model_path")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="as in trainer.max_steps=300"
    )
