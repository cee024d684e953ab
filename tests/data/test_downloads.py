from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import platformdirs
import pytest

from groundling import InputError
from groundling.data.downloads import fetch_file

CONTENT = b"0123456789" * 100
CHECKSUM = sha256(CONTENT).hexdigest()


class DownloadHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404 if self.path == "/missing" else 200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write({"/truncated": CONTENT[:10], "/corrupt": CONTENT[::-1]}.get(self.path, CONTENT))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.delenv("GROUNDLING_CACHE")
    monkeypatch.setenv("GROUNDLING_DATA", str(tmp_path / "local"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), DownloadHandler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_is_cached_in_a_private_directory(server, tmp_path):
    assert fetch_file("set/file", f"{server}/complete", CHECKSUM).read_bytes() == CONTENT
    assert fetch_file("set/file", f"{server}/missing", CHECKSUM).read_bytes() == CONTENT
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("path", ["missing", "truncated", "corrupt"])
def test_failed_download_caches_nothing_and_names_the_local_path(server, tmp_path, path):
    with pytest.raises(InputError, match=r"put a copy at \$GROUNDLING_DATA/set/file"):
        fetch_file("set/file", f"{server}/{path}", CHECKSUM)
    assert not list((tmp_path / "cache").iterdir())


def test_local_copy_takes_precedence(server, tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "file").write_text("local")
    assert fetch_file("file", f"{server}/complete", CHECKSUM).read_text() == "local"
