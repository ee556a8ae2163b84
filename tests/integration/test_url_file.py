"""The `url` file in CIL_HOME, from which local clients read the API's address."""

from tests.support.servers import find_free_port, wait_until


def test_url_file_names_the_oldest_running_service(embedded):
    first = embedded.start_server("up", "--workers=0")
    url_file = embedded.directory / "home" / "url"
    second = embedded.start("api", "--port", port := find_free_port())
    wait_until(lambda: embedded.log_file.read_text().count("API reference") == 2)
    assert url_file.read_text() == embedded.url
    first.terminate()
    wait_until(lambda: url_file.read_text() == f"http://127.0.0.1:{port}")
    assert second.poll() is None
