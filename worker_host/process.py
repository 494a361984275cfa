"""Runs one rank as a plain child process: `python -m worker_host.process`.

Its standard input brings the settings and the secret, which a command line would show to every
user. The kernel closes that pipe however the parent ends, and then this process ends too. Its
standard output carries only the reason for a failure.
"""

import os
import sys
import threading
import traceback

import msgspec

from wire_protocol.errors import StartupError
from wire_protocol.ranks import RankSettings


def run_until_failure(settings: RankSettings, secret: bytes) -> str:
    """Runs a rank, and returns why it failed. The caller must then end the process."""
    try:
        from worker_host.host import run_rank

        run_rank(settings, secret, threading.Event())
    except StartupError as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    return ""


def _end_with_parent() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


def main() -> None:
    reasons = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    line = sys.stdin.buffer.readline()
    settings, secret = msgspec.json.decode(line, type=tuple[RankSettings, bytes])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        os.write(reasons, run_until_failure(settings, secret).encode()[:4096])
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
