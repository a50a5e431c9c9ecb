"""The dashboard's static files. They hold no data, so they need no key: the page asks for one."""

from importlib.resources import files

from fastapi import Request, Response

_SCRIPTS = ("main.js", "common.js", "plot.js", "playground.js", "conversation.js", "origins.js")
FILES = {
    "/": ("index.html", "text/html"),
    "/dashboard/style.css": ("style.css", "text/css"),
    "/dashboard/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/dashboard/{name}": (name, "text/javascript") for name in _SCRIPTS},
}


async def serve_file(request: Request) -> Response:
    name, media_type = FILES[request.scope["path"]]
    return Response((files(__name__) / name).read_bytes(), media_type=media_type)
