"""GET /v1/models."""

import time
from typing import Annotated, Literal

from fastapi import Path, Request
from pydantic import BaseModel

from doraserve.api.guards import client_router
from doraserve.api.service import service_of
from doraserve.engine import Engine

router = client_router("OpenAI")
STARTED = int(time.time())


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = STARTED
    owned_by: str = "doraserve"
    parent: str | None
    max_model_len: int


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


def _model(engine: Engine, name: str) -> Model:
    parent = None if name == engine.name else engine.name
    return Model(id=name, parent=parent, max_model_len=engine.loaded.max_length)


@router.get("/v1/models")
async def list_models(request: Request) -> Models:
    """The base model, then each adapter, with the base as its `parent`."""
    engine = service_of(request).engine
    names = dict.fromkeys([engine.name, *await engine.adapters.names()])
    return Models(data=[_model(engine, name) for name in names])


@router.get("/v1/models/{name:path}")
async def describe_model(
    name: Annotated[str, Path(openapi_examples={"example": {"value": "pirate"}})], request: Request
) -> Model:
    engine = service_of(request).engine
    if name != engine.name:
        await engine.adapters.require(name)
    return _model(engine, name)
