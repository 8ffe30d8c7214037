"""The FastAPI application."""

from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp

from doraserve.api import admin, console, generate, insight, operations
from doraserve.api.access import Access
from doraserve.api.errors import handle_errors
from doraserve.api.openai import chat, completions, models
from doraserve.api.service import Service


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(
        title="doraserve",
        summary="Many DoRA and LoRA adapters, served from one frozen model.",
        version=version("doraserve"),
        redoc_url=None,
    )
    app.state.service = service
    for module in (generate, operations, completions, chat, models, admin, insight, console):
        app.include_router(module.router)
    handle_errors(app)
    app.add_middleware(Access, service=service)
    return operations.scrapes_first(app, service)
