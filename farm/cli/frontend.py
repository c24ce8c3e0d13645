"""`farm frontend`."""

from typing import Annotated

import typer

from farm.cli import options
from farm.cli.output import print_json, say, table
from farm.errors import InputError, did_you_mean
from farm.frontends.catalog import FRONTENDS
from farm.frontends.environments import Environment, environments
from farm.settings import Settings

app = typer.Typer(no_args_is_help=True, help="Install what converts PyTorch, TensorFlow and Paddle models.")


@app.command()
def install(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME...", help="torch, tensorflow or paddle.", autocompletion=lambda: [*FRONTENDS]
        ),
    ],
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="A Python 3.11 or 3.12; the farm's own by default.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Install it anew.")] = False,
) -> None:
    """Download a front end into an environment of its own, under FARM_FRONTENDS_DIR."""
    wanted = dict.fromkeys(word for name in names for word in name.lower().replace(",", " ").split())
    for name in wanted:
        if name not in FRONTENDS:
            hint = f"{did_you_mean(name, FRONTENDS)}the front ends are {', '.join(FRONTENDS)}"
            raise InputError(f"there is no front end {name}", hint)
    settings = Settings.load()
    for name in wanted:
        environment = Environment(settings.frontends_folder, FRONTENDS[name])
        if not environment.install(python, force=force, tell=say):
            say(f"{name} is installed already")
        elif settings.is_embedded or not environment.frontend.on_workers:
            say(f"{name} is installed", style="green")
        else:
            say(f"{name} is installed; restart this machine's workers to have them use it", style="green")


@app.command("list")
def list_frontends(as_json: options.Json = False) -> None:
    """Show which front ends this machine has."""
    rows = [
        {
            "name": environment.frontend.name,
            "installed": environment.is_installed,
            "version": environment.frontend.version,
            "takes": environment.frontend.takes,
            "folder": str(environment.folder),
        }
        for environment in environments(Settings.load().frontends_folder)
    ]
    if as_json:
        print_json(rows)
        return
    table(
        ["NAME", "INSTALLED", "VERSION", "TAKES"],
        [(row["name"], "yes" if row["installed"] else "no", row["version"], row["takes"]) for row in rows],
    )
