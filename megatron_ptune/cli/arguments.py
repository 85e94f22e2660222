"""The commands and their flags.

A command is named as `module:function`, so that `--help` imports none of them.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from pkgutil import iter_modules
from typing import NoReturn

from megatron_ptune.interop import formats
from megatron_ptune.utils.errors import UserError

_FLAG = re.compile(r"--?[a-zA-Z]\S*")
_ANY_OVERRIDE = re.compile(r"\+*[\w.\[\]]+=")
_SECTION_OVERRIDE = re.compile(r"\+*(trainer|model|inference|exp_manager)\.[\w.\[\]]+=")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ptune", description="Teach a frozen language model new tasks.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, usage: str, summary: str, function: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            name,
            usage=f"ptune {name} {usage} [options] [KEY=VALUE ...]",
            help=summary,
            description=f"{summary[0].upper() + summary[1:]}. KEY=VALUE overrides a setting.",
            allow_abbrev=False,
        )
        command.add_argument("--backbone", metavar="PATH", help="sets model.language_model_path")
        command.set_defaults(command=function, takes_words=True)
        return command

    init = subparsers.add_parser("init", help="write a starter config and example data")
    init.add_argument("folder", metavar="DIR")
    init.add_argument("--slurm", action="store_true", help="and batch scripts")
    init.set_defaults(command="run_commands:init")

    download = subparsers.add_parser("download", help="fetch a backbone, for offline nodes")
    download.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub")
    download.add_argument("--revision", help="a branch, tag or commit")
    download.set_defaults(command="run_commands:download")

    train = add(
        "train", "--config FILE", "tune the prompts that a config describes", "run_commands:train"
    )
    check = add(
        "check",
        "--config FILE",
        "show what a run would see, without loading weights",
        "run_commands:check",
    )
    for command in (train, check):
        command.add_argument("--config", metavar="FILE", help="a YAML config")
    check.add_argument("--rows", type=int, default=2, metavar="N", help="to show of each task")
    train.add_argument("--restart", action="store_true", help="set the folder's old run aside")

    predict = add(
        "predict",
        "ARCHIVE DATA... --output FILE",
        "answer every row of a file",
        "inference_commands:predict",
    )
    predict.add_argument("--output", metavar="FILE", help="text; JSON if it ends in .jsonl")
    predict.add_argument("--config", metavar="FILE", help="NeMo's inference keys instead")

    evaluate = add(
        "evaluate",
        "ARCHIVE DATA...",
        "score an archive or a checkpoint",
        "inference_commands:evaluate",
    )
    evaluate.add_argument("--config", metavar="FILE", help="the untuned baseline, not an archive")

    generate = add(
        "generate",
        "ARCHIVE [INPUT...]",
        "answer arguments or standard input",
        "inference_commands:generate",
    )
    generate.add_argument("--plain", action="store_true", help="whole prompts, with no task")
    generate.add_argument("--json", action="store_true", help="with tokens and finish reason")

    for command in (predict, evaluate, generate):
        command.add_argument("--task", metavar="NAME", help="the task of rows that name none")
    for command in (train, check, predict):
        command.add_argument("--config-path", metavar="DIR", help="the folder of --config-name")
        command.add_argument("--config-name", metavar="NAME", help="as in NeMo, for --config")

    summary = "make an archive of a NeMo or PEFT prompt"
    import_ = add("import", "PATH --output ARCHIVE", summary, "interop_commands:import_")
    import_.add_argument("--task", metavar="NAME", help="a name for the task")
    summary = "write prompts for PEFT, NeMo or TensorRT-LLM"
    export = add(
        "export", "ARCHIVE --format FORMAT --output PATH", summary, "interop_commands:export"
    )
    format_names = [module.name for module in iter_modules(formats.__path__)]
    export.add_argument("--format", required=True, help=", ".join(format_names))
    export.add_argument("--task", metavar="NAME", help="only this task")
    for command in (import_, export):
        _add_output(command)
    _add_prompts_commands(subparsers.add_parser("prompts", help="manage an archive's tasks"))
    _add_cache_command(subparsers.add_parser("cache", help="show or prune the token cache"))
    return parser


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _build_parser()
    # argparse takes positionals in one run only, and overrides may stand anywhere.
    ours, literal = list(arguments), []
    if "--" in ours:
        ours, literal = ours[: ours.index("--")], ours[ours.index("--") + 1 :]
    options, rest = parser.parse_known_args(ours)
    takes_words = "takes_words" in options
    if strays := [word for word in rest if _FLAG.fullmatch(word) or not takes_words]:
        parser.error(f"unrecognised arguments: {' '.join(strays)}")
    if "config_name" in options:
        _choose_config(options, parser)
    # Beside a config, any key may be meant. Elsewhere `x=1` may be an input or a file's name.
    override = _ANY_OVERRIDE if getattr(options, "config", None) else _SECTION_OVERRIDE
    options.overrides = [word.lstrip("+") for word in rest if override.match(word)]
    options.words = [word for word in rest if not override.match(word)] + literal
    options.arguments = arguments
    return options


def _add_prompts_commands(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True, metavar="ACTION")

    listing = subparsers.add_parser("list", help="show the tasks, without loading a model")
    listing.add_argument("archive")
    form = listing.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="as one JSON object")
    form.add_argument("--show-config", action="store_true", help="the archive's config instead")
    listing.set_defaults(command="archive_commands:list_prompts")

    merge = subparsers.add_parser("merge", help="join archives that have the same backbone")
    merge.add_argument("archives", nargs="+", metavar="archive")
    merge.set_defaults(command="archive_commands:merge_prompts")

    remove = subparsers.add_parser("remove", help="write an archive without some tasks")
    remove.add_argument("archive")
    remove.add_argument("tasks", nargs="+", metavar="task")
    remove.set_defaults(command="archive_commands:remove_prompts")

    for writer in (merge, remove):
        _add_output(writer)


def _add_cache_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "prune"], default="show")
    parser.add_argument("--dir", metavar="DIR", help="a model.data.index_mapping_dir instead")
    parser.add_argument(
        "--older-than",
        type=float,
        metavar="DAYS",
        help="prune what has not been used for this long (30); 0 prunes everything",
    )
    parser.set_defaults(command="cache_command:cache")


def _add_output(command: argparse.ArgumentParser) -> None:
    command.add_argument("--output", required=True, metavar="PATH")
    command.add_argument("--force", action="store_true", help="replace the output if it exists")


def _choose_config(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if options.config_name is not None and options.config is None:
        path = Path(options.config_path or "", options.config_name)
        options.config = str(path) if path.suffix in (".yaml", ".yml") else f"{path}.yaml"
    elif options.config_name or options.config_path:
        parser.error("give --config FILE, or else --config-name NAME with any --config-path")
    elif options.config is None and options.command != "inference_commands:predict":
        parser.error("--config FILE is required")
