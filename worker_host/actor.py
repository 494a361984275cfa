"""The Ray actor around one rank. The router imports this module, so torch is imported late."""

import os
import sys
import threading
import time
from concurrent.futures import Future

import msgspec
import ray

from wire_protocol.ranks import RankSettings
from worker_host.process import run_until_failure

# The wait lets the router read why the rank failed, and paces a rank that keeps failing.
LINGER_SECONDS = 1.0


class RankActor:
    """Starts its rank when constructed, since that is all that Ray repeats after a crash."""

    def __init__(self, settings: RankSettings, secret: bytes, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        settings = msgspec.structs.replace(settings, host=ray.util.get_node_ip_address())
        self._watched = False
        self._failure: Future[str] = Future()
        threading.Thread(
            target=self._run, args=(settings, secret), name="rank", daemon=True
        ).start()

    def failure(self) -> str:
        """Waits until the rank fails, and says why. The router asks this of a first start only."""
        self._watched = True
        return self._failure.result()

    def _run(self, settings: RankSettings, secret: bytes) -> None:
        try:
            reason = run_until_failure(settings, secret)
            if not self._watched:
                print(reason, file=sys.stderr, flush=True)
            self._failure.set_result(reason)
        finally:
            time.sleep(LINGER_SECONDS)
            os._exit(1)
