"""Templates and JSON. Users' text is escaped, and its control characters are spelt out."""

import json
import re
import shlex
import time
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

from fastapi.responses import HTMLResponse, JSONResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from farm import __version__
from farm.records.padding import describe_padding
from farm.records.profile import describe, describe_inputs, is_exact
from farm.records.verdicts import by_urgency
from farm.text import clean
from farm.units import counted, format_duration, format_percent, format_size
from farm.web.trade_off import trade_off


class AsciiJson(JSONResponse):
    """Safe to print in a terminal, as curl does."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def render(template: str, *, is_live: bool = False, make: str = "", **values: Any) -> HTMLResponse:
    """A page that `is_live` asks for itself again every two seconds. It loads anew if its `make` changes."""
    return HTMLResponse(_templates.get_template(template).render(is_live=is_live, make=make, **values))


def _shown(value: object) -> object:
    return clean(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _age(moment: datetime) -> str:
    seconds = time.time() - moment.timestamp()
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{int(seconds // length)} {unit} ago"
    return "just now"


def _prose(text: str) -> Markup:
    """A message, with what it has between backticks set as code."""
    pieces = re.split(r"`([^`\n]+)`", clean(text))
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if index % 2 else piece for index, piece in enumerate(pieces)
    )


def _link(path: str, **query: object) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


_templates = Environment(
    loader=PackageLoader("farm.web"),
    autoescape=True,
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    version=__version__,
    link=_link,
    describe_inputs=describe_inputs,
    describe_padding=describe_padding,
    by_urgency=by_urgency,
    trade_off=trade_off,
)
_templates.tests.update(exact=is_exact)
_templates.filters.update(
    age=_age,
    percent=lambda share: format_percent(share).replace(".0%", "%"),
    duration=format_duration,
    size=format_size,
    prose=_prose,
    shell_word=shlex.quote,
    profile=describe,
    number="{:,}".format,
    counted=counted,
    segment=lambda text: quote(text, safe=""),
)
