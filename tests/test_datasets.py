"""The downloader, against a server on the loopback address."""

import io
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import h5py
import pytest

SCRIPT = Path(__file__).parents[1] / "datasets/download.py"


def small_set():
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["train"] = [[1.0, 2.0]]
    return buffer.getvalue()


WHOLE = small_set()
REPLIES = {  # the body, and the length announced
    "/whole.hdf5": (WHOLE, len(WHOLE)),
    "/cut.hdf5": (WHOLE[:1000], len(WHOLE)),
    "/cut-unannounced.hdf5": (WHOLE[:1000], None),
    "/page.hdf5": (b"<html>", 6),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in REPLIES:
            return self.send_error(404)
        body, length = REPLIES[self.path]
        self.send_response(200)
        if length:
            self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def download():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        command = [sys.executable, SCRIPT, "--base-url", f"http://127.0.0.1:{server.server_port}/"]
        direct = os.environ | {"no_proxy": "127.0.0.1"}
        yield lambda *arguments: subprocess.run([*command, *arguments], capture_output=True, text=True, env=direct)
        server.shutdown()


def test_a_set_is_saved(download, tmp_path):
    result = download(tmp_path / "new", "whole")
    assert (result.returncode, result.stdout.strip()) == (0, str(tmp_path / "new/whole.hdf5"))
    assert [file.read_bytes() for file in (tmp_path / "new").iterdir()] == [WHOLE]


def test_a_set_that_exists_is_kept(download, tmp_path):
    (tmp_path / "whole.hdf5").write_bytes(b"mine")
    assert download(tmp_path, "whole.hdf5").returncode == 0
    assert (tmp_path / "whole.hdf5").read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing", "404"),
        ("cut", "cut off after 1,000 of"),
        ("cut-unannounced", "whole HDF5 file"),
        ("page", "whole HDF5 file"),
        ("data/whole", "not the name of a set"),
    ],
)
def test_a_failure_is_one_line_and_leaves_nothing(download, tmp_path, name, cause):
    result = download(tmp_path, name)
    assert result.returncode == 1 and cause in result.stderr and len(result.stderr.splitlines()) == 1
    assert list(tmp_path.iterdir()) == []
