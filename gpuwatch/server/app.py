"""The analyzer's HTTP interface."""

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from gpuwatch.model.time import MINUTE
from gpuwatch.server import clock, page
from gpuwatch.server.access import Access
from gpuwatch.server.analyzer import Analyzer
from gpuwatch.server.metrics import AnalyzerMetrics
from gpuwatch.server.otlp_routes import LARGEST_BODY, OtlpRoutes

ACTIONS_LISTED = 200
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def build_app(analyzer: Analyzer, access: Access) -> web.Application:
    board, otlp = analyzer.board, OtlpRoutes(analyzer.intake, access)

    @web.middleware
    async def guard_reading(request: web.Request, handler: Handler) -> web.StreamResponse:
        """The OTLP routes, which are the only ones to take POST, have their own rule."""
        if request.method != "POST" and request.path != "/health":
            access.check_reader(request)
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    async def first_page(_: web.Request) -> web.Response:
        return page.first_page(analyzer, await analyzer.controller.latest_actions(page.ROWS))

    async def findings(_: web.Request) -> web.Response:
        return web.json_response(
            {
                "simulated": analyzer.simulated,
                "gpus_reporting": board.gpus_reporting,
                "gpus_known": board.gpus_known,
                "findings": [finding.to_json() for finding in (*board.worst_first(), *board.resolved)],
                "gpu_hours": {state: round(hours, 4) for state, hours in board.gpu_hours().items()},
            }
        )

    async def actions(_: web.Request) -> web.Response:
        latest = await analyzer.controller.latest_actions(ACTIONS_LISTED)
        return web.json_response({"simulated": analyzer.simulated, "actions": latest})

    async def metrics(_: web.Request) -> web.Response:
        body = generate_latest(AnalyzerMetrics(analyzer, otlp.refused))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def health(_: web.Request) -> web.Response:
        if board.ticked_at is None or clock.now() - board.ticked_at > MINUTE:
            raise web.HTTPServiceUnavailable(text="The engine has not run in the last minute.\n")
        return web.Response(text="ok\n")

    app = web.Application(middlewares=[guard_reading], client_max_size=LARGEST_BODY)
    app.add_routes(
        [
            web.get("/", first_page),
            web.get("/api/v1/findings", findings),
            web.get("/api/v1/actions", actions),
            web.get("/metrics", metrics),
            web.get("/health", health),
        ]
    )
    # Real telemetry has no place in a simulated fleet.
    if not analyzer.simulated:
        app.add_routes(otlp.routes())
    return app
