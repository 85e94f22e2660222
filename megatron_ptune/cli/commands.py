"""The commands, with their flags and positionals.

A command is named as `module:function`, so that `--help` imports none of them.
"""

import argparse
import csv
from collections.abc import Mapping, Sequence
from pkgutil import iter_modules
from typing import Any, NoReturn

from megatron_ptune.formats import converters
from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.version import VERSION

_TUNED = "an archive, a finished run's folder or a checkpoint"


class _StoreOnce(argparse.Action):
    """Stores a value, and refuses another for the same flag, where argparse would keep the last."""

    def __call__(
        self, parser: argparse.ArgumentParser, options: Any, value: Any, flag: str | None = None
    ) -> None:
        first = vars(options).setdefault("first_values", {}).setdefault(self.dest, value)
        if flag is not None and value is not first and value != first:
            parser.error(f"{flag} takes one value, and is given twice. Give it once")
        setattr(options, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


class Command:
    """A command that takes KEY=VALUE overrides. Its flags and positionals are parsed apart."""

    def __init__(self, name: str, summary: str, function: str) -> None:
        self.name, self.summary = name, summary
        self.flags = _Parser(prog=f"ptune {name}", add_help=False, allow_abbrev=False)
        self.flags.add_argument("--backbone", metavar="PATH", help="sets model.language_model_path")
        self.flags.set_defaults(command=function)
        self.positionals = _Parser(prog=f"ptune {name}", add_help=False)

    def add_positional(self, name: str, meaning: str, nargs: str | None = None) -> None:
        self.positionals.add_argument(
            name, metavar=name.upper(), help=meaning, nargs=nargs, type=lambda word: word[1:]
        )

    def parse_positionals(self, words: Sequence[str], options: argparse.Namespace) -> list[str]:
        """Store the positionals in `options`, and return the words that are left over."""
        # Behind a space, which is taken off again, no text can pass for a flag or for `--`.
        _, extra = self.positionals.parse_known_args([f" {word}" for word in words], options)
        return [word[1:] for word in extra]


def build_parser(commands: Mapping[str, Command]) -> argparse.ArgumentParser:
    """Returns the parser of all help, and of the commands that take no overrides."""
    parser = _Parser(prog="ptune", description="Teach a frozen language model new tasks.")
    parser.add_argument("--version", action="version", version=f"ptune {VERSION}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    init = subparsers.add_parser("init", help="write a starter config and example data")
    init.add_argument("folder", metavar="DIR")
    init.add_argument("--slurm", action="store_true", help="and batch scripts")
    init.set_defaults(command="run_commands:init")

    download = subparsers.add_parser("download", help="fetch a backbone, for offline nodes")
    download.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub")
    download.add_argument("--revision", help="a branch, tag or commit")
    download.set_defaults(command="run_commands:download")

    push = subparsers.add_parser("push", help="upload an archive and its model card to the hub")
    push.add_argument("archive", metavar="ARCHIVE", help="an archive, or a finished run's folder")
    push.add_argument("repository", metavar="REPO", help="OWNER/NAME, which is made if need be")
    push.add_argument("--public", action="store_true", help="let everyone read it")
    push.set_defaults(command="interop_commands:push")

    for name, command in commands.items():
        summary = command.summary
        subparser = subparsers.add_parser(
            name,
            parents=[command.positionals, command.flags],
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
        )
        subparser.add_argument(
            "overrides", nargs="*", metavar="KEY=VALUE", help="overrides a setting"
        )
    _add_prompts_commands(subparsers.add_parser("prompts", help="manage an archive's tasks"))
    _add_cache_command(subparsers.add_parser("cache", help="show or prune the token cache"))
    return parser


def commands_with_overrides() -> dict[str, Command]:
    """Returns the commands that take KEY=VALUE overrides, by name."""
    commands = (*_run_commands(), *_inference_commands(), _serve_command(), *_interop_commands())
    return {command.name: command for command in commands}


def _run_commands() -> tuple[Command, ...]:
    train = Command(
        "train", "tune prompts, from a config or from a file of rows", "run_commands:train"
    )
    summary = "show what a run would see, without loading weights"
    check = Command("check", summary, "run_commands:check")
    summary = "train with the best of each KEY=A,B,C, or of some learning rates"
    sweep = Command("sweep", summary, "run_commands:sweep")
    for command in (train, sweep, check):
        _add_config(command.flags, "a YAML config")
        add = command.flags.add_argument
        add("--data", action="append", metavar="FILE", help="rows, with no config; may be repeated")
        add("--target", metavar="FIELD", help="with --data: the field to predict")
        add(
            "--inputs",
            action="extend",
            type=_field_names,
            metavar="FIELD,...",
            help="with --data: the fields that the model reads",
        )
        add("--method", help="with no config: prompt, prefix, lora or prefix+lora")
        add("--teacher-prompt", dest="teacher_prompt_file", metavar="FILE", help="a text to distil")
        add("--reward", metavar="FILE.py:NAME", help="a function or a metric to learn from")
        add("--from", dest="parent", metavar="RUN", help="a run or an archive to go on tuning")
        add("--output", metavar="RUN", help="the run's folder")
    for command in (train, sweep):
        command.flags.add_argument("--restart", action="store_true", help="set an old run aside")
    check.flags.add_argument("--rows", type=int, default=2, metavar="N", help="shown of each task")
    return train, sweep, check


def _field_names(text: str) -> list[str]:
    """Splits at commas as a line of CSV is split, so that a name in quotes may have one."""
    return next(csv.reader([text.replace("\n", " ")], skipinitialspace=True))


def _inference_commands() -> tuple[Command, ...]:
    predict = Command("predict", "answer every row of a file", "inference_commands:predict")
    predict.add_positional("archive", _TUNED, "?")
    predict.add_positional("data", "files of rows", "*")
    predict.flags.add_argument("--output", metavar="FILE", help="text; or .jsonl, .csv or .tsv")
    predict.flags.add_argument(
        "--force", action="store_true", help="replace what is no earlier output"
    )
    _add_config(predict.flags, "NeMo's inference keys, in place of ARCHIVE, DATA and --output")

    summary = "score an archive or a checkpoint"
    evaluate = Command("evaluate", summary, "inference_commands:evaluate")
    evaluate.add_positional("archive", f"{_TUNED}; none with --config", "?")
    evaluate.add_positional("data", "files of rows with their answers", "*")
    evaluate.flags.add_argument("--config", metavar="FILE", help="score its tasks untuned")

    summary = "answer arguments or standard input"
    generate = Command("generate", summary, "inference_commands:generate")
    generate.add_positional("archive", f"{_TUNED}; with --backbone it may be left out", "?")
    generate.add_positional("input", "a text, or a row in JSON; by default, each line read", "*")
    generate.flags.add_argument("--plain", action="store_true", help="whole prompts, with no task")
    generate.flags.add_argument("--json", action="store_true", help="with tokens and finish reason")

    compare = Command("compare", "score archives on the same rows", "inference_commands:compare")
    compare.add_positional("paths", "ARCHIVE ARCHIVE... DATA; ARCHIVE#TASK is one task of it", "+")
    compare.flags.add_argument(
        "--rows", type=int, default=20, metavar="N", help="changed ones shown"
    )
    compare.flags.add_argument("--json", action="store_true", help="with every changed row")

    for command in (evaluate, compare):
        command.flags.add_argument("--metric", metavar="FILE.py:FUNCTION", help="one of your own")
    for command in (predict, evaluate, compare, generate):
        command.flags.add_argument("--task", metavar="NAME", help="the task of rows that name none")
    return predict, evaluate, compare, generate


def _serve_command() -> Command:
    serve = Command("serve", "answer over OpenAI's protocol", "serve_command:serve")
    serve.add_positional("archive", f"{_TUNED}; all on one backbone", "*")
    add = serve.flags.add_argument
    add("--prompt-dir", metavar="DIR", help="serve its archives too, as they come and go")
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (%(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send; or set PTUNE_API_KEY")
    for flag, default, meaning in (
        ("--max-queue", 1024, "sequences that may wait"),
        ("--max-body-bytes", 2**20, "in one request"),
        ("--drain-seconds", 25, "to finish requests after a signal"),
    ):
        add(flag, type=int, default=default, metavar="N", help=f"{meaning} (%(default)s)")
    return serve


def _interop_commands() -> tuple[Command, ...]:
    summary = "make an archive of a NeMo or PEFT prompt"
    import_ = Command("import", summary, "interop_commands:import_")
    import_.add_positional("path", "a .nemo file, or a PEFT adapter's folder")
    import_.flags.add_argument("--task", metavar="NAME", help="a name for the task")

    summary = "write tasks for other tools, such as PEFT or vLLM"
    export = Command("export", summary, "interop_commands:export")
    export.add_positional("archive", _TUNED)
    format_names = [module.name for module in iter_modules(converters.__path__)]
    export.flags.add_argument("--format", required=True, help=", ".join(format_names))
    export.flags.add_argument("--task", metavar="NAME", help="only this task")

    for command in (import_, export):
        _add_output(command.flags)
    return import_, export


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

    rename = subparsers.add_parser("rename", help="write an archive with a task under a new name")
    for name in ("archive", "task", "name"):
        rename.add_argument(name)
    rename.set_defaults(command="archive_commands:rename_prompt")

    for writer in (merge, remove, rename):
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


def _add_config(command: argparse.ArgumentParser, meaning: str) -> None:
    command.add_argument("--config", metavar="FILE", help=meaning)
    command.add_argument("--config-name", metavar="NAME", help="as in NeMo, for --config")
    command.add_argument("--config-path", metavar="DIR", help="the folder of --config-name")
