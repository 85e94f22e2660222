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
    _add_overrides(train)
    train.set_defaults(command=commands.train)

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


def _add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backbone", metavar="PATH", help="sets model.language_model_path")
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="as in trainer.max_steps=300"
    )
