"""Static files of the dashboard and the API reference. They contain no experiment data, so they require no token."""

import hashlib
import mimetypes
from importlib.metadata import distribution
from pathlib import Path
from string import Template
from typing import Any

from fastapi import FastAPI, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

STATIC_DIRECTORY = Path(__file__).parent / "static"
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
SECURITY_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


class _VersionedFiles(StaticFiles):
    """Static files under a versioned URL, which browsers may cache indefinitely."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(SECURITY_HEADERS | {"Cache-Control": "public, max-age=31536000, immutable"})
        return response


def mount_dashboard(app: FastAPI) -> None:
    mimetypes.add_type("text/javascript", ".js")  # Some systems default to text/plain, which breaks ES modules.
    assets = f"assets/{_hash_static_files()}"
    app.mount(f"/{assets}", GZipMiddleware(_VersionedFiles(directory=STATIC_DIRECTORY), compresslevel=1))
    page = _render_index_page(assets)

    @app.api_route("/", methods=["GET", "HEAD"], name="dashboard", include_in_schema=False)
    async def get_dashboard() -> HTMLResponse:
        return HTMLResponse(page, headers=SECURITY_HEADERS | {"Cache-Control": "no-cache"})

    _mount_api_reference(app)


def _mount_api_reference(app: FastAPI) -> None:
    """Serve Swagger UI from local files with relative URLs, so that it works offline and under a path prefix."""
    wheel = distribution("fastapi-offline")
    assets = f"assets/swagger-{wheel.version}"
    app.mount(f"/{assets}", _VersionedFiles(directory=str(wheel.locate_file("fastapi_offline/static"))))

    @app.get("/docs", name="reference", include_in_schema=False)
    async def get_api_reference() -> HTMLResponse:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="cilcore's API",
            swagger_js_url=f"{assets}/swagger-ui-bundle.js",
            swagger_css_url=f"{assets}/swagger-ui.css",
            swagger_favicon_url=f"{assets}/favicon.png",
        )


def _list_static_files(pattern: str) -> list[str]:
    return sorted(file.relative_to(STATIC_DIRECTORY).as_posix() for file in STATIC_DIRECTORY.rglob(pattern))


def _hash_static_files() -> str:
    content = b"".join(name.encode() + (STATIC_DIRECTORY / name).read_bytes() for name in _list_static_files("*.*"))
    return hashlib.blake2b(content, digest_size=6).hexdigest()


def _render_index_page(assets: str) -> str:
    """Render index.html. Preloading all modules saves one round trip per level of the import graph."""
    links = [f'<link rel="stylesheet" href="{assets}/{name}">' for name in _list_static_files("*.css")]
    links += [f'<link rel="modulepreload" href="{assets}/{name}">' for name in _list_static_files("*.js")]
    template = Template((STATIC_DIRECTORY / "index.html").read_text(encoding="utf-8"))
    return template.substitute(assets=assets, links="\n    ".join(links))
