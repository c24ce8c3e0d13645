"""Whether a farm could ever build a request."""

from farm.errors import InputError
from farm.frontends.catalog import FRONTENDS
from farm.frontends.environments import missing_error
from farm.records.capabilities import Capabilities, Route


def check_route(
    machine: Capabilities | None, route: Route, flag: str | None, *, is_here: bool = True
) -> None:
    """A fleet may gain a worker, and so takes any job. An embedded farm's machine will not gain a GPU.

    `flag` is what makes the route need one.
    """
    if machine is None:
        return
    where = "this machine" if is_here else "the farm's machine"
    if machine.toolchain_for(Route(route.target)) is None:
        raise InputError(
            f"{where} cannot build {route.target}; it can build {machine.describe()}",
            "trt needs such a GPU and the trt extra, and @VERSION that version: see `farm doctor`",
            code="no-worker",
        )
    if route.frontend and route.frontend not in machine.frontends:
        raise missing_error(FRONTENDS[route.frontend])
    if route.must_run and not machine.toolchain_for(Route(route.target, must_run=True)):
        raise InputError(
            f"{flag} needs a GPU that runs {route.target} engines, and {where} has none",
            f"drop {flag}, or submit to a farm that has such a worker",
            code="no-worker",
        )
