"""How a router and workers that were started apart find and trust each other."""

import contextlib
import hashlib
import os
import secrets
import socket
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.router.fleet import State
from wire_protocol.config.settings import ClusterOptions
from wire_protocol.errors import StartupError
from wire_protocol.loopback import is_loopback
from wire_protocol.request import Address

SHORTEST_SECRET = 16


class WorkerInfo(msgspec.Struct, kw_only=True):
    """What a worker tells `twinpool route`, under the key `twinpool` of `/server_info`."""

    protocol: int
    incarnation: str
    state: State
    secret_tag: str
    bootstrap: Address
    router: str | None  # This is the incarnation of the router that it serves.
    model: str  # This is a hub name or an absolute path.
    revision: str | None = None  # For a hub name, this is the commit.
    hf_overrides: dict[str, Any] | None = None
    model_name: str
    fingerprint: str | None  # It is None until a rank is up.
    context_length: int
    dp_size: int


def cluster_secret(settings: ClusterOptions) -> bytes:
    secret, source = settings.cluster_secret, "--cluster-secret"
    if secret is None:
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        path = config / "twinpool" / "cluster-secret"
        try:
            secret, source = _read_or_make(path), str(path)
        except OSError as error:
            raise StartupError(
                f"Cannot keep a secret in {path}: {error.strerror}. Set TWINPOOL_CLUSTER_SECRET."
            ) from error
    if len(secret := secret.strip()) < SHORTEST_SECRET:
        raise StartupError(
            f"The secret in {source} must have {SHORTEST_SECRET} characters or more."
        )
    return secret.encode()


def secret_tag(secret: bytes) -> str:
    """Returns a hash that shows when two secrets differ, but is too short to confirm a guess."""
    return hashlib.sha256(b"tag" + secret).hexdigest()[:4]


def _read_or_make(path: Path) -> str:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Of processes that start together, one link wins, and none sees a half-written file.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    if path.stat().st_mode & 0o077:
        raise StartupError(f"Other users can read the cluster secret. Run: chmod 600 {path}")
    return path.read_text(errors="replace")


def advertised_address(settings: ClusterOptions) -> str:
    """Returns the IP address at which other hosts reach this one."""
    name = settings.advertise_host or socket.gethostname()
    try:
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        found = []
    for family, *_, address in sorted(found, key=lambda entry: entry[0] != socket.AF_INET):
        if settings.advertise_host or not is_loopback(str(address[0])):
            with contextlib.suppress(OSError), socket.socket(family) as trial:
                trial.bind(address)
                return str(address[0])
    raise StartupError(
        f"{name!r} is not an address at which other hosts reach this one. Set --advertise-host."
    )
