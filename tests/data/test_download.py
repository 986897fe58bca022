"""Downloads, from a server on the loopback address."""

import functools
import hashlib
import http.server
import threading

import pytest

from functional_nn import data

CONTENT = b"a,b\n1,2\n"
CHECKSUM = hashlib.sha256(CONTENT).hexdigest()


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/cut":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(CONTENT[:3])


@pytest.fixture
def address(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "set.csv").write_bytes(CONTENT)
    monkeypatch.setenv("FNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FNN_DATA_DIR", str(tmp_path / "own"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_is_kept_and_a_damaged_copy_replaced(address, tmp_path):
    path = data.fetch("small/set.csv", f"{address}/set.csv", CHECKSUM)
    path.write_bytes(CONTENT[:3])
    assert data.fetch("small/set.csv", f"{address}/set.csv", CHECKSUM).read_bytes() == CONTENT
    (tmp_path / "served" / "set.csv").unlink()
    assert data.fetch("small/set.csv", f"{address}/set.csv", CHECKSUM) == path


@pytest.mark.parametrize(
    ("file", "checksum", "cause"),
    [("set.csv", "0" * 64, "checksum"), ("gone", CHECKSUM, "HTTP"), ("cut", CHECKSUM, "broke off")],
)
def test_a_failed_download_leaves_nothing(address, tmp_path, file, checksum, cause):
    with pytest.raises(OSError, match=rf"{cause}.*FNN_DATA_DIR/small/set.csv"):
        data.fetch("small/set.csv", f"{address}/{file}", checksum)
    assert not any(path.is_file() for path in (tmp_path / "cache").rglob("*"))


def test_the_users_own_copy_comes_first_and_is_not_checked(address, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "set.csv").write_text("mine")
    assert data.fetch("set.csv", f"{address}/set.csv", CHECKSUM).read_text() == "mine"
