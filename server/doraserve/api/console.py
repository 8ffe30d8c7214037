"""The console at `/`. Its files need no token: all that they show comes from the API."""

from importlib.resources import files
from pathlib import PurePosixPath

from fastapi import APIRouter, HTTPException, Response

router = APIRouter(include_in_schema=False)

TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {
    file.name: (file.read_bytes(), TYPES[suffix])
    for file in (files("doraserve.api") / "static").iterdir()
    if (suffix := PurePosixPath(file.name).suffix) in TYPES
}
POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # The browser then refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def page() -> Response:
    return await asset("index.html")


@router.get("/static/{file}")
async def asset(file: str) -> Response:
    if file not in FILES:
        raise HTTPException(404)
    content, media_type = FILES[file]
    return Response(content, headers=HEADERS, media_type=media_type)
