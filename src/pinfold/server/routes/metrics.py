"""What Prometheus scrapes."""

from fastapi import APIRouter
from starlette.responses import PlainTextResponse, Response

from pinfold.model.errors import ForbiddenError
from pinfold.server.call import Call
from pinfold.server.middleware.metrics import CONTENT_TYPE

router = APIRouter(tags=["monitoring"])

SCRAPERS = "pinfold.metrics"
"""A project that only an operator can let anyone into. A read-only token of it has nothing else
to read, whereas an operator's token in a scraper's configuration would be as good as root."""


@router.get("/metrics", response_class=PlainTextResponse)
async def read_metrics(call: Call) -> Response:
    if not call.caller.operator and call.project != SCRAPERS:
        raise ForbiddenError(
            "Metrics cover every project. An operator makes a token for them with "
            f"`pinfold token create prometheus --project {SCRAPERS} --read-only`."
        )
    return Response(await call.request.app.state.metrics.render(), media_type=CONTENT_TYPE)
