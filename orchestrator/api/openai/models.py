"""`/v1/models`."""

import time
from typing import Any

from aiohttp import web

from orchestrator.api.core.service import Service
from orchestrator.api.http.app_keys import SERVICE
from orchestrator.api.http.responses import json_response

routes = web.RouteTableDef()

_STARTED = int(time.time())


@routes.get("/v1/models")
async def list_models(http: web.Request) -> web.Response:
    return json_response({"object": "list", "data": [_card(http.app[SERVICE])]})


@routes.get("/v1/models/{name:.+}")
async def retrieve_model(http: web.Request) -> web.Response:
    service = http.app[SERVICE]
    service.check_model(http.match_info["name"])
    return json_response(_card(service))


def _card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "twinpool",
        "max_model_len": service.pools.context_length,
    }
