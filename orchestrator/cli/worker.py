"""`twinpool worker` runs one worker group without Ray."""

import os
from typing import Any

from orchestrator.cli.flags import ConfigFile, with_settings
from wire_protocol.config.settings import WorkerSettings
from wire_protocol.config.sources import load_settings


@with_settings(WorkerSettings)
def worker(config: ConfigFile = None, **flags: Any) -> None:
    """Run one worker group of MODEL with no Ray, under `twinpool route` or an SGLang router."""
    settings = load_settings(flags, os.environ, config, WorkerSettings)
    from orchestrator.api.http.listener import listen

    listener = listen(settings)
    from orchestrator.standalone.server import WorkerServer

    WorkerServer(settings, listener).run()
