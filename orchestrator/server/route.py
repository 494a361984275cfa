"""`twinpool route`: the router alone, before workers of any engine that were started apart."""

from orchestrator.backends.discovery import Discovery, listed_workers, worker_session
from orchestrator.server.discovering import DiscoveringServer
from wire_protocol.config.settings import RouteSettings


class RouteServer(DiscoveringServer[RouteSettings]):
    async def _serve(self) -> None:
        session = await self._cleanup.enter_async_context(worker_session(self._settings))
        workers = listed_workers(self._settings)
        discovery = Discovery(self._settings, session, {worker.role for worker in workers})
        for worker in workers:
            discovery.add(worker)
        async with self._routing(discovery):
            pass
