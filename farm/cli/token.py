"""`farm token`."""

from typing import Annotated

import typer

from farm.cli import options
from farm.cli.output import print_json, say, table
from farm.db import tokens
from farm.db.database import Database
from farm.settings import Settings
from farm.units import parse_duration

app = typer.Typer(help="Let people use the farm through `farm serve`.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="A person or a service. Its jobs go by this name.")]


@app.command()
def create(
    name: Name,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="It may look and fetch, and no more.")
    ] = False,
    expires: Annotated[
        str | None, typer.Option(metavar="AGE", help="End it after this long: 12h, 90d.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a token, and print its secret. That is never shown again."""
    seconds = None if expires is None else parse_duration(expires)
    database = _database()
    secret = tokens.create(database, name, read_only=read_only, seconds=seconds)
    if as_json:
        [made] = (token for token in tokens.listed(database) if token.name == name)
        print_json({"token": secret, **made.to_json()})
    else:
        say(f"This is {name}'s FARM_TOKEN. The farm keeps only its hash, so copy it now.", stderr=True)
        say(secret)


@app.command("list")
def list_command(as_json: options.Json = False) -> None:
    """List the tokens, also those that have ended."""
    found = tokens.listed(_database())
    if as_json:
        print_json(found)
    elif found:
        rows = [
            (
                token.name,
                token.state,
                "read" if token.read_only else "read, submit",
                f"{token.created_at.astimezone():%Y-%m-%d}",
                f"{token.expires_at.astimezone():%Y-%m-%d %H:%M}" if token.expires_at else "never",
            )
            for token in found
        ]
        table(["NAME", "STATE", "MAY", "CREATED", "EXPIRES"], rows)
    else:
        say("There are no tokens yet. Make one with `farm token create NAME`.")


@app.command()
def revoke(name: Name, as_json: options.Json = False) -> None:
    """End a token at once. Its jobs stay, and a new token of that name has them."""
    token = tokens.revoke(_database(), name)
    if as_json:
        print_json(token)
    else:
        say(f"revoked {name}")


def _database() -> Database:
    return Database(Settings.load().for_operator("`farm token`"))
