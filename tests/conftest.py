import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch

from tfmcert.cli import main
from tfmcert_controls import standardized


@pytest.fixture
def y():
    return standardized(torch.randn(24, generator=torch.Generator().manual_seed(0)))


@pytest.fixture
def task():
    """X, y and X_query of a small smooth regression."""
    generator = np.random.default_rng(0)
    X = generator.normal(size=(43, 3))
    return X[:40], np.sin(X[:40, 0]) + X[:40, 1] * X[:40, 2] + 0.1 * generator.normal(size=40), X[40:]


@dataclass
class Invocation:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. Strings are split at spaces; paths are not."""

    def invoke(*parts):
        with pytest.raises(SystemExit) as stop:
            main([word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])])
        captured = capsys.readouterr()
        assert "Traceback" not in captured.err, captured.err
        return Invocation(stop.value.code, captured.out, captured.err)

    return invoke


@pytest.fixture
def server():
    """A loopback HTTP server. `routes` maps a path's ending to (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            httpd.requests.append(self.path)
            path = self.path.partition("?")[0]
            status, headers, body = next((r for end, r in httpd.routes.items() if path.endswith(end)), (404, {}, b""))
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.routes, httpd.requests, httpd.url = {}, [], f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.02,), daemon=True).start()
        yield httpd
        httpd.shutdown()


SMALL = """
models = ["tabdpt-v1.2"]
weights = "miniature"
datasets = ["diabetes"]
rows = 24
contexts = 2
queries = 2
"""


@pytest.fixture
def grid(tmp_path):
    """Writes a small grid file, with some of its lines replaced and some added."""

    def write(extra="", **changes):
        lines = dict(line.split(" = ") for line in SMALL.strip().splitlines())
        lines |= {key: repr(value) for key, value in changes.items()}
        path = tmp_path / "grid.toml"
        path.write_text("".join(f"{key} = {value}\n" for key, value in lines.items() if value != "None") + extra)
        return path

    return write
