"""Parse the command line and run a command. Slow imports wait until the options are validated."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

from bioattn import __version__
from bioattn._core import errors
from bioattn._core.errors import InputError, format_flag
from bioattn.experiments.config import COMMANDS
from bioattn.experiments.config.fields import OptionSpec, get_option_specs
from bioattn.experiments.config.toml import merge_config_file

RESUME_REMEDY = "the same command resumes from what is saved"
POSITIONAL_OPTIONS = {"data": "data", "figures": "results", "export": "result"}  # by command


class _ArgumentParser(argparse.ArgumentParser):
    """A parser that raises an InputError instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        """Raise an InputError with argparse's `message`."""
        raise InputError(message)


def _add_option(parser: argparse.ArgumentParser, command: str, spec: OptionSpec) -> None:
    """Add the option `spec` to the `parser` of `command`. Its values stay strings until validation."""
    names = [format_flag(spec.name)]
    settings: dict[str, Any] = {"help": spec.help.replace("%", "%%"), "metavar": spec.metavar}
    if spec.name == POSITIONAL_OPTIONS.get(command):
        names, settings["nargs"] = [spec.name], "*" if spec.is_list else "?"
    elif spec.value_type is bool:
        settings = {"help": settings["help"], "action": argparse.BooleanOptionalAction}
    elif spec.is_list:
        settings |= {"nargs": "+", "action": "extend"}
    if (command, spec.name) == ("train", "seeds"):
        names.append("--seed")
    parser.add_argument(*names, **settings)


def _build_parser() -> argparse.ArgumentParser:
    """Build the parser, with a subparser for each command."""
    parser = _ArgumentParser("bioattn", description="Attention experiments in visual and auditory networks.")
    parser.add_argument("--version", action="version", version=f"bioattn {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="|".join([*COMMANDS, "cache"]))
    for command, options_class in COMMANDS.items():
        summary = options_class.__doc__
        subparser = subparsers.add_parser(
            command, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        for spec in get_option_specs(options_class).values():
            if spec.has_flag:
                _add_option(subparser, command, spec)
    subparser = subparsers.add_parser("cache", help="Show the cache's location and size, or clear it.")
    subparser.add_argument("action", nargs="?", choices=["show", "clear"], help="clear keeps the downloads")
    return parser


def parse_arguments(argv: Sequence[str] | None) -> tuple[str, Any]:
    """Return the command's name and its validated options or, for `cache`, its action."""
    parser = _build_parser()
    namespace, unknown_arguments = parser.parse_known_args(argv)
    arguments = vars(namespace)
    command = arguments.pop("command")
    if command == "cache":
        return command, parser.parse_args(argv).action
    if unknown_arguments:
        flag = unknown_arguments[0].partition("=")[0]
        if command in POSITIONAL_OPTIONS and flag == format_flag(POSITIONAL_OPTIONS[command]):
            raise InputError(f"{command} takes no {flag}; give the path by itself")
        names = [name for name, spec in get_option_specs(COMMANDS[command]).items() if spec.has_flag]
        raise errors.make_unknown_option_error(unknown_arguments[0], names)
    arguments = merge_config_file(COMMANDS[command], arguments)
    if command == "train" and "attention" not in arguments:
        raise InputError(
            "train compares a network with and without the modules in --attention, such as gam; "
            "to train the audio CNN that sweeps use, run bioattn pretrain"
        )
    if command == "data" and "data" not in arguments:
        raise InputError("name the data to check: a corpus, a directory or a manifest")
    return command, COMMANDS[command](**arguments)


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. The exit status is 2 for invalid input, 1 for an OSError and 130 for Ctrl+C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # redirected output on Windows cannot encode β
    try:
        with errors.is_command_line.set(True):
            command, options = parse_arguments(argv)
            from bioattn.cli import commands

            with nullcontext() if command == "cache" else options.activate_context():
                getattr(commands, f"run_{command}_command")(options)
    except InputError as error:
        _report_and_exit(str(error), 2)
    except OSError as error:
        if errors.is_disk_full_error(error):
            path = error.filename or "a file"
            _report_and_exit(f"cannot write {path}: {error.strerror}; make room, and {RESUME_REMEDY}", 1)
        _report_and_exit(str(error), 1)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        _report_and_exit(f"stopped; {RESUME_REMEDY}", 130)


def _report_and_exit(message: str, status: int) -> NoReturn:
    """Print `message` to stderr, and exit with the code `status`."""
    print(f"bioattn: {message}", file=sys.stderr)
    sys.exit(status)
