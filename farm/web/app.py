"""The routes put together."""

from pathlib import Path

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from farm import __version__
from farm.client.direct import DirectBackend
from farm.web import api, changes, downloads, monitoring, pages, questions, uploads
from farm.web.access import Gate
from farm.web.failures import HANDLED, answer_error
from farm.web.guard import Guard
from farm.web.reader import Reader
from farm.web.rendering import AsciiJson


def make_app(backend: DirectBackend) -> FastAPI:
    app = FastAPI(
        title="trt-farm",
        version=__version__,
        openapi_url="/api/openapi.json",
        docs_url=None,  # these two pages load their scripts from a CDN
        redoc_url=None,
        default_response_class=AsciiJson,
    )
    app.state.reader = Reader(backend)
    app.state.uploads = uploads.Uploads(backend)
    app.state.gate = Gate(backend.database, backend.settings.serve_token)
    app.include_router(pages.router, include_in_schema=False)
    app.include_router(monitoring.router, include_in_schema=False)
    # A job's name may have slashes, so the routes that add to its address come before its own.
    for part in (downloads, uploads, changes, questions, api):
        app.include_router(part.router, prefix="/api")
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in HANDLED:
        app.add_exception_handler(kind, answer_error)
    app.add_middleware(Guard, gate=app.state.gate)
    return app
