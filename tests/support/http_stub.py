"""A loopback server that stands for a webhook or a scrape target."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class HttpStub(ThreadingHTTPServer):
    """GET gives `page`. POST answers with each of `statuses`, and then accepts and keeps `messages`."""

    retry_after = "0"

    def __init__(self, page: str = "", statuses: tuple[int, ...] = ()) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.page, self.statuses, self.messages = page, list(statuses), []
        self.posted_at: list[float] = []
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/services/s3cret"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_) -> None:
        self.shutdown()
        self.server_close()

    def texts(self) -> list[str]:
        return [message["text"] for message in self.messages]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self._answer(200, self.server.page.encode())

    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posted_at.append(time.monotonic())
        if self.server.statuses:
            self._answer(self.server.statuses.pop(0), b"no")
        else:
            self.server.messages.append(message)
            self._answer(200, b"ok")

    def _answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_) -> None:
        pass
