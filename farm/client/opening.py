"""Which back end some settings name."""

from typing import TYPE_CHECKING

from farm.client.backend import Backend
from farm.settings import Settings

if TYPE_CHECKING:
    from farm.client.direct import DirectBackend


def open_backend(settings: Settings | None = None) -> Backend:
    settings = settings or Settings.load()
    if settings.url:
        from farm.client.remote import RemoteBackend

        return RemoteBackend(settings)
    from farm.client.direct import DirectBackend

    return DirectBackend(settings)


def open_as_operator(what: str, settings: Settings | None = None) -> "DirectBackend":
    """For what no token may do."""
    from farm.client.direct import DirectBackend

    return DirectBackend((settings or Settings.load()).for_operator(what))
