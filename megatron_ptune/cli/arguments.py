"""From a command line to a command's options. Overrides may stand anywhere among its words."""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from megatron_ptune.cli.commands import Command, build_parser, commands_with_overrides

_RUN_COMMANDS = ("train", "sweep", "check")
_FLAG = re.compile(r"--?[a-zA-Z]\S*")
_ANY_OVERRIDE = re.compile(r"\+*[\w.\[\]]+=")
_SECTION_OVERRIDE = re.compile(r"\+*(trainer|model|inference|exp_manager)\.[\w.\[\]]+=")


def parse_arguments(arguments: Sequence[str]) -> Namespace:
    """Returns a command's options, with its function's name in `command`."""
    commands = commands_with_overrides()
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words, literal = arguments[:end], arguments[end + 1 :]
    if not words or words[0] not in commands or "-h" in words or "--help" in words:
        return build_parser(commands).parse_args(arguments)
    options = _parse_command(commands[words[0]], words[1:], literal)
    options.arguments = arguments
    return options


def _parse_command(command: Command, words: Sequence[str], literal: Sequence[str]) -> Namespace:
    """Flags first, since only argparse knows which words are their values; then positionals."""
    options, rest = command.flags.parse_known_args(words)
    if unknown := [word for word in rest if _FLAG.fullmatch(word)]:
        command.flags.error(f"unrecognized arguments: {' '.join(unknown)}")
    if "config_name" in options:
        _choose_config(command, options)
    if command.name in _RUN_COMMANDS:
        _check_training_source(command, options)

    # Beside a config, any key may be meant. Elsewhere `x=1` may be an input or a file's name.
    takes_any_key = command.name in _RUN_COMMANDS or getattr(options, "config", None)
    override = _ANY_OVERRIDE if takes_any_key else _SECTION_OVERRIDE
    options.overrides = [word.lstrip("+") for word in rest if override.match(word)]
    positionals = [word for word in rest if not override.match(word)]
    if extra := command.parse_positionals([*positionals, *literal], options):
        command.flags.error(f"{extra[0]!r} is not an override, such as trainer.max_steps=300")
    return options


def _choose_config(command: Command, options: Namespace) -> None:
    if options.config_name is not None and options.config is None:
        path = Path(options.config_path or "", options.config_name)
        options.config = str(path) if path.suffix in (".yaml", ".yml") else f"{path}.yaml"
    elif options.config_name or options.config_path:
        command.flags.error("give --config FILE, or else --config-name NAME with any --config-path")


def _check_training_source(command: Command, options: Namespace) -> None:
    if options.parent is not None:
        inherited = options.config, options.target, options.inputs, options.teacher_prompt_file
        if any(x is not None for x in (*inherited, options.method)):
            command.flags.error("--from has the parent's task and method. Change them by KEY=VALUE")
        if command.name != "check" and options.output is None:
            command.flags.error("--from needs --output, a folder for the new run")
        return
    if options.config is not None:
        if any(x is not None for x in (options.data, options.target, options.inputs)):
            command.flags.error(
                "--data, --target and --inputs take the place of --config. Give one or the other"
            )
        if options.method is not None:
            command.flags.error("with --config, set model.virtual_prompt_style and model.lora")
        if options.reward is not None:
            command.flags.error("with --config, set the task's objective and reward_function")
        if options.teacher_prompt_file:
            command.flags.error("with --config, name the text in its task's teacher_prompt_file")
        return
    has_rows = options.backbone and (options.data or options.teacher_prompt_file)
    if command.name == "check" and not has_rows:
        command.flags.error("--config FILE is required, or else --backbone and --data")
    if command.name != "check" and not (has_rows and options.output):
        command.flags.error("--config FILE is required, or else --backbone, --data and --output")
