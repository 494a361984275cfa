"""`twinpool route` runs the router in front of workers that were started separately."""

import os
from typing import Any

from orchestrator.cli.flags import ConfigFile, with_settings
from wire_protocol.config.settings import RouteSettings
from wire_protocol.config.sources import load_settings


@with_settings(RouteSettings)
def route(config: ConfigFile = None, **flags: Any) -> None:
    """Run the router alone, before Twinpool, SGLang or vLLM workers."""
    settings = load_settings(flags, os.environ, config, RouteSettings)
    from orchestrator.api.http.listener import listen

    listener = listen(settings, settings.grpc_port)
    from orchestrator.server.route import RouteServer

    RouteServer(settings, listener).run()
