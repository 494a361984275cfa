"""The shared objects that a handler finds in `http.app`."""

from aiohttp import web

from orchestrator.api.core.service import Service
from orchestrator.router.contract import Pools

SERVICE = web.AppKey("service", Service)
POOLS = web.AppKey[Pools]("pools")
