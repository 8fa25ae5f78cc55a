"""The routes behind the pages, and the pages' own files, which are public and hold no data."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.staticfiles import StaticFiles

from airflow_hpc_provider.exceptions import HpcError
from airflow_hpc_provider.ui import actions, csv_route, fleet, job_routes, log_routes, stage_routes

_HEADERS = {
    # Or a browser would mix the modules of two releases after an upgrade.
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}

app = FastAPI(openapi_url=None)


@app.middleware("http")
async def _add_headers(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await answer(request)
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


@app.exception_handler(HpcError)
def _explain(_: Request, error: HpcError) -> Response:
    return JSONResponse({"detail": str(error)}, 409)


for _routes in (actions, csv_route, fleet, job_routes, log_routes, stage_routes):
    app.include_router(_routes.router)
app.mount("/", StaticFiles(directory=Path(__file__).with_name("static")))
