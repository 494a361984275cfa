"""The shared objects that a handler finds in `http.app`."""

from aiohttp import web

from orchestrator.api.core.service import Service

SERVICE = web.AppKey("service", Service)
