"""`farm serve`."""

from typing import Annotated

import typer

from farm.cli.output import say
from farm.settings import Settings


def serve(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
) -> None:
    """Serve the dashboard, a JSON API and /metrics, and take jobs from clients that have a token."""
    from farm.web.server import Server

    server = Server(Settings.load(), host, port)
    say(f"dashboard: {server.url}")
    if server.needs_token:
        say("log in with any user name, and your token or FARM_SERVE_TOKEN as the password", style="dim")
    server.run()
