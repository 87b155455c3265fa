"""An OTLP receiver that decodes as the analyzer does, and can be told to fail."""

import gzip
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Lock, Thread

import polars as pl

from gpuwatch.ingest.otlp import OtlpDecoder
from gpuwatch.model.telemetry import Telemetry


class Receiver(HTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status, self.reply = 200, b""
        self.requests: list[tuple[str, dict[str, str], bytes]] = []
        self.lock = Lock()
        self.decoder = OtlpDecoder()
        self._parts = [Telemetry()]
        Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_) -> None:
        self.shutdown()
        self.server_close()

    def table(self, name: str) -> pl.DataFrame:
        """One of the telemetry's tables, with all that has been accepted so far."""
        with self.lock:
            self._parts.append(self.decoder.drain())
        return pl.concat([getattr(part, name) for part in self._parts], how="diagonal")

    def latest(self, gpu: str) -> dict[str, float]:
        rows = self.table("samples").filter(gpu=gpu).sort("time").tail(1).to_dicts()
        return {name: value for row in rows for name, value in row.items() if value is not None}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        with server.lock:
            status = server.status
            server.requests.append(
                (self.path, {key.lower(): value for key, value in self.headers.items()}, body)
            )
            if status == 200:
                add = server.decoder.add_logs if self.path.endswith("logs") else server.decoder.add_metrics
                add(body, self.headers["Content-Type"])
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(server.reply)

    def log_message(self, *_) -> None:
        pass
