"""The admin routes, and vLLM's two for the controllers that call those."""

import asyncio
from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import Path, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field
from starlette.datastructures import FormData, UploadFile

from dora_adapters.files import FOLDER_LIMIT, Files, check_size, needed
from doraserve.api.guards import BoundedRequest, admin_router
from doraserve.api.schemas import Strict
from doraserve.api.service import service_of
from doraserve.catalog.catalog import Catalog, Entry
from doraserve.catalog.version import refusing
from doraserve.errors import ConflictError, InvalidRequestError

router = admin_router("Admin")

Name = Annotated[str, Path(openapi_examples={"example": {"value": "my-pirate"}})]
EXAMPLE_SOURCE = "examples/adapters/pirate"
CREATED: dict[int | str, dict[str, Any]] = {201: {"model": Entry, "description": "A new name."}}
FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
FORM = {"type": "object", "properties": {"files": FILES, "pinned": {"type": "boolean"}}}
UPLOAD = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": FORM}}}}


class LoadRequest(Strict):
    source: str = Field(
        description="A folder, `org/repo[@revision][/subfolder]`, `hf://...` or `s3://...`.",
        examples=[EXAMPLE_SOURCE],
    )
    pinned: bool | None = Field(None, description="Keep it on the device. Null: as it was.")


class Listing(BaseModel):
    adapters: list[Entry]


class VllmUnload(BaseModel):
    lora_name: str = Field(examples=["vllm-pirate"])


class VllmLoad(VllmUnload):
    lora_path: str = Field(examples=[EXAMPLE_SOURCE])
    load_inplace: bool = False


def _catalog(request: Request) -> Catalog:
    return service_of(request).engine.adapters


@router.get("/admin/adapters")
async def list_adapters(request: Request) -> Listing:
    return Listing(adapters=await _catalog(request).entries())


@router.put("/admin/adapters/{name}", responses=CREATED)
async def load(name: Name, body: LoadRequest, request: Request, response: Response) -> Entry:
    """Load or replace an adapter. Returns once it is stored and can serve."""
    entry, is_new = await _catalog(request).load(name, body.source, body.pinned)
    response.status_code = 201 if is_new else 200
    return entry


@router.put("/admin/adapters/{name}/files", responses=CREATED, openapi_extra=UPLOAD)
async def upload(name: Name, request: Request, response: Response) -> Entry:
    """The same, from uploaded files. They are known by their file names, not their fields."""
    if isinstance(request, BoundedRequest):
        request.limit, request.remedy = FOLDER_LIMIT, "upload only the adapter's files"
    async with request.form() as form:
        pinned = _pinned(form)
        with refusing(name):
            files = await asyncio.to_thread(_uploaded, form)
    entry, is_new = await _catalog(request).load(name, files, pinned)
    response.status_code = 201 if is_new else 200
    return entry


@router.get("/admin/adapters/{name}")
async def describe(name: Name, request: Request) -> Entry:
    return await _catalog(request).entry(name)


@router.post("/admin/adapters/{name}/merge")
async def merge(name: Name, request: Request) -> Entry:
    """Serve it from a merged copy of the weights. Requests that are running keep their mode."""
    return await _catalog(request).merge(name)


@router.delete("/admin/adapters/{name}/merge")
async def unmerge(name: Name, request: Request) -> Entry:
    return await _catalog(request).unmerge(name)


@router.post("/admin/adapters/{name}/pin")
async def pin(name: Name, request: Request) -> Entry:
    """Keep it on the device."""
    return await _catalog(request).pin(name)


@router.delete("/admin/adapters/{name}/pin")
async def unpin(name: Name, request: Request) -> Entry:
    return await _catalog(request).unpin(name)


@router.delete("/admin/adapters/{name}", status_code=204)
async def unload(name: Name, request: Request) -> None:
    """Running requests finish. The source is not touched."""
    await _catalog(request).unload(name)


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def vllm_load(body: VllmLoad, request: Request) -> str:
    try:
        await _catalog(request).load(body.lora_name, body.lora_path, overwrite=body.load_inplace)
    except ConflictError as error:
        if body.load_inplace:
            raise
        raise InvalidRequestError(str(error), "lora_name") from error
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


@router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def vllm_unload(body: VllmUnload, request: Request) -> str:
    await _catalog(request).unload(body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


def _pinned(form: FormData) -> bool | None:
    fields = {key: value.lower() for key, value in form.items() if isinstance(value, str)}
    if fields.keys() - {"pinned"} or fields.get("pinned", "") not in ("", "true", "false"):
        raise InvalidRequestError("the form takes files, and pinned as true or false")
    return {"true": True, "false": False}.get(fields.get("pinned", ""))


def _uploaded(form: FormData) -> Files:
    """The adapter's files. Of a whole folder, those in its subfolders are left out."""
    parts = [
        (PurePosixPath((part.filename or "").replace("\\", "/")), part)
        for _, part in form.multi_items()
        if isinstance(part, UploadFile)
    ]
    if any(path.is_absolute() or ".." in path.parts for path, _ in parts):
        raise InvalidRequestError("a file's name cannot be absolute or hold ..")
    depth = min((len(path.parts) for path, _ in parts), default=0)
    top = [(path.name, part) for path, part in parts if len(path.parts) == depth]
    uploads = dict(top)
    if len(uploads) < len(top):
        raise InvalidRequestError("two files have the same name; upload one adapter at a time")
    names = needed(uploads)
    for name in names:
        check_size(name, uploads[name].size or 0)
    return {name: uploads[name].file.read() for name in names}
