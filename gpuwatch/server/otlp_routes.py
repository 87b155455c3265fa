"""OTLP over HTTP."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from aiohttp import web

from gpuwatch.server.access import Access
from gpuwatch.server.intake import Intake

log = logging.getLogger(__name__)

LARGEST_BODY = 16 * 2**20  # after decompression, which aiohttp stops at this size
_QUICK_TO_DECODE = 256 * 2**10  # of protobuf; anything slower would hold up the other requests

# What full success looks like in each encoding. A web page cannot post either type to another origin.
_EMPTY_RESPONSE = {"application/x-protobuf": b"", "application/json": b"{}"}


class OtlpRoutes:
    def __init__(self, intake: Intake, access: Access) -> None:
        self.refused: Counter[str] = Counter()
        self._intake = intake
        self._access = access

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/metrics", self._metrics), web.post("/v1/logs", self._logs)]

    async def _metrics(self, request: web.Request) -> web.Response:
        return await self._receive(request, self._intake.otlp.add_metrics)

    async def _logs(self, request: web.Request) -> web.Response:
        response = await self._receive(request, self._intake.otlp.add_logs)
        self._intake.urgent.set()
        return response

    async def _receive(self, request: web.Request, add: Callable[[bytes, str], None]) -> web.Response:
        try:
            self._access.check_sender(request)
            await _decode(request, add)
        except web.HTTPClientError as refusal:
            code = str(refusal.status)
            if not self.refused[code]:
                log.warning("refusing telemetry from %s: %s", request.remote, refusal.reason)
            self.refused[code] += 1
            raise
        return web.Response(body=_EMPTY_RESPONSE[request.content_type], content_type=request.content_type)


async def _decode(request: web.Request, add: Callable[[bytes, str], None]) -> None:
    if request.content_type not in _EMPTY_RESPONSE:
        raise web.HTTPUnsupportedMediaType(text=f"Send {' or '.join(_EMPTY_RESPONSE)}.\n")
    if (request.content_length or 0) > LARGEST_BODY:
        raise web.HTTPRequestEntityTooLarge(LARGEST_BODY)
    try:
        body = await request.read()
        if len(body) > _QUICK_TO_DECODE or "json" in request.content_type:
            await asyncio.to_thread(add, body, request.content_type)
        else:
            add(body, request.content_type)
    except (ValueError, web.RequestPayloadError, ConnectionError) as error:
        raise web.HTTPBadRequest(text=f"This is not OTLP: {error}\n") from None
