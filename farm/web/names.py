"""Names in addresses. One may hold slashes, plain or as %2F. Only a plain one starts a route's suffix."""

from urllib.parse import unquote

from starlette.convertors import Convertor, register_url_convertor
from starlette.types import Scope


def routed_path(scope: Scope) -> str:
    """The path with each %2F left as it came. The server has decoded those too."""
    segments = scope["raw_path"].partition(b"?")[0].split(b"/")
    return "/".join(unquote(segment).replace("%", "%25").replace("/", "%2F") for segment in segments)


class _Name(Convertor[str]):
    regex = r"(?s:.+?)"

    def convert(self, value: str) -> str:
        return unquote(value)

    def to_string(self, value: str) -> str:
        return value


register_url_convertor("name", _Name())
