"""`twinpool serve` starts both pools on Ray, and the router in front of them."""

import os
from typing import Any

from orchestrator.cli.flags import ConfigFile, with_settings
from wire_protocol.config.settings import ServeSettings
from wire_protocol.config.sources import load_settings


@with_settings(ServeSettings)
def serve(config: ConfigFile = None, **flags: Any) -> None:
    """Serve MODEL over HTTP, with both pools as Ray actors.

    Each option can also come from the config file, or from a variable such as TWINPOOL_DP_SIZE.
    """
    settings = load_settings(flags, os.environ, config, ServeSettings)
    from orchestrator.api.http.listener import listen

    listener = listen(settings, settings.grpc_port)
    from orchestrator.server.serve import RayServer

    RayServer(settings, listener).run()
