"""The static files of the dashboard and of the API reference."""

import re
from urllib.parse import urljoin

from fastapi.testclient import TestClient

from cilcore_api.dashboard import STATIC_DIRECTORY


def test_index_needs_no_token_and_links_only_immutable_assets(api):
    anonymous_client = TestClient(api.app)
    page = anonymous_client.get("/")
    assert page.headers["cache-control"] == "no-cache"
    policy = dict(rule.split(" ", 1) for rule in page.headers["content-security-policy"].split("; "))
    assert (policy["default-src"], policy["script-src"], policy["connect-src"]) == ("'none'", "'self'", "'self'")

    urls = set(re.findall(r'(?:href|src)="([^#"]+)"', page.text))
    assert any(url.endswith("/main.js") for url in urls)
    for url in urls:
        assert url.startswith("assets/")
        response = anonymous_client.get(f"/{url}")
        assert response.is_success and "immutable" in response.headers["cache-control"], url


def test_no_script_writes_html():
    for script in STATIC_DIRECTORY.rglob("*.js"):
        assert not re.search("innerHTML|outerHTML|insertAdjacentHTML|document.write", script.read_text("utf-8")), script


def test_api_reference_is_self_hosted_and_works_under_a_prefix(api):
    urls = re.findall(r"""(?:href=|src=|url: )["']([^"']+)""", api.http.get("/docs").text)
    assert len(urls) == 4
    for url in (urljoin("/user/ada/docs", url) for url in urls):
        assert url.startswith("/user/ada/")
        assert api.http.get(url.removeprefix("/user/ada")).status_code == 200
