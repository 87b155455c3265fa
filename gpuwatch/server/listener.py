"""The socket behind `--listen`."""

import errno
import os
import socket
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from gpuwatch.model.errors import UserError


@dataclass(frozen=True)
class Listener:
    socket: socket.socket

    @property
    def on_loopback(self) -> bool:
        return ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        """Where a client on this machine finds us."""
        host, port, *_ = self.socket.getsockname()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen_on(address: str) -> Listener:
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        port = None
    if port is None:
        raise UserError(f"--listen takes HOST:PORT, such as 127.0.0.1:9401, not {address!r}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return Listener(socket.create_server((host, port), family=family))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"{address} is already in use; choose another port with --listen") from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UserError(f"cannot listen on {address}: {reason}") from None
