"""The list of commands."""

from importlib import import_module
from typing import Annotated

import typer

from farm import __version__
from farm.cli.foreign_flags import BuildCommand

# Each panel of the help lists its commands, as "module:name" under farm.cli.
_COMMANDS = {
    "Build": ("submit:submit", "check:check", "shapes:shapes"),
    "Jobs": ("jobs:status", "jobs:jobs", "jobs:logs", "jobs:wait", "jobs:cancel", "jobs:retry", "jobs:fetch"),
    "Use an engine": ("run:run", "run:bench", "compare:compare", "diff:diff", "export:export"),
    "Operate": (
        "env:init_env",
        "admin:doctor",
        "admin:worker",
        "admin:workers",
        "frontend:frontend",
        "serve:serve",
        "token:token",
        "gc:gc",
        "gc:pin",
        "admin:db",
        "store:store",
    ),
}
_GROUPS = ("shapes", "export", "frontend", "db", "store", "token")  # a module's Typer group is its `app`


def make_app(wanted: str = "") -> typer.Typer:
    """The whole command line or, since that is quicker, only the command that is wanted."""
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")
    app.callback()(_root)
    commands = [(panel, *entry.split(":")) for panel, entries in _COMMANDS.items() for entry in entries]
    for panel, module_name, name in [
        command for command in commands if command[2] == wanted.replace("-", "_")
    ] or commands:
        try:
            module = import_module(f"farm.cli.{module_name}")
        except ModuleNotFoundError:
            if name == wanted.replace("-", "_"):
                raise
            continue  # an install that only serves still has --help and --version
        if name in _GROUPS:
            app.add_typer(module.app, name=name, rich_help_panel=panel)
        else:
            kind = BuildCommand if panel == "Build" else None
            app.command(name.replace("_", "-"), cls=kind, rich_help_panel=panel)(getattr(module, name))
    return app


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"trt-farm {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Hand over a model and some real inputs; get checked TensorRT engines."""
