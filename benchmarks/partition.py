"""Runs each pool in a network namespace of its own, and cuts links between them under load.

python -m benchmarks.partition

It needs root and iproute2. The whole network is made inside a private namespace with no way out.
"""

import contextlib
import io
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.chaos import Case, load, make_case
from tests.support.server import Server, run_command, wait_until
from tests.support.standalone import SECRET, wait_ready
from tests.support.tiny_models import make_tiny_model

ROUTER_HOST = "192.0.2.1"
HOSTS = {"prefill": "192.0.2.2", "decode": "192.0.2.3"}
PHASE_SECONDS = 10
CLIENTS = 6
# Each drops packets in silence, and is undone by its second command.
CUTS = {
    "between the pools": (
        "; ".join(f"bridge link set dev {role} isolated on" for role in HOSTS),
        "; ".join(f"bridge link set dev {role} isolated off" for role in HOSTS),
    ),
    **{
        f"{role} from everything": (
            f"ip link set {role} nomaster",
            f"ip link set {role} master hub",
        )
        for role in HOSTS
    },
}


def shell(command: str) -> None:
    subprocess.run(["sh", "-ec", command], check=True)


def make_network() -> None:
    shell("mkdir -p /run/netns; mount -t tmpfs none /run/netns; ip link set lo up")
    shell(f"ip link add hub up type bridge; ip address add {ROUTER_HOST}/24 dev hub")
    shell("ip link set hub address 02:00:00:00:00:01")  # else it changes as ports leave
    for role, host in HOSTS.items():
        shell(
            f"ip netns add {role}; ip link add {role} type veth peer name eth0 netns {role};"
            f"ip link set {role} master hub up; ip -n {role} address add {host}/24 dev eth0;"
            f"ip -n {role} link set eth0 up; ip -n {role} link set lo up"
        )


@contextlib.contextmanager
def deployment(model: Path) -> Iterator[Server]:
    with contextlib.ExitStack() as stack:
        pools = []
        for role, host in HOSTS.items():
            options = ["--role", role, "--host", host, "--no-auth", "--transport", "tcp"]
            wrapper = ["ip", "netns", "exec", role]
            worker = run_command("worker", model, *options, env=SECRET, wrapper=wrapper)
            pools += [f"--{role}", stack.enter_context(worker).url]
        options = [*pools, "--advertise-host", ROUTER_HOST, "--disaggregate", "always"]
        router = stack.enter_context(run_command("route", *options, env=SECRET))
        wait_ready(router)
        yield router


def hands_off(router: Server) -> bool:
    body = {"text": "Is the link up?", "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}
    return bool(router.post("/generate", body)["meta_info"]["route"]["transport"] == "tcp")


def under_cut(router: Server, cases: list[Case], cut: str, mend: str) -> tuple[Counter[str], float]:
    """What the clients saw, and how long after the mend handoffs resumed."""
    end = time.monotonic() + 2 + PHASE_SECONDS
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(load, router, cases, seed, end) for seed in range(CLIENTS)]
        time.sleep(2)
        shell(cut)
        seen = sum((client.result() for client in clients), Counter[str]())
    shell(mend)
    mended = time.monotonic()
    wait_until(lambda: hands_off(router))
    healing = time.monotonic() - mended
    router.wait_idle()
    return seen, healing


def main() -> None:
    if sys.argv[1:] != ["--inside"]:
        inside = [sys.executable, "-m", "benchmarks.partition", "--inside"]
        os.execvp("unshare", ["unshare", "--net", "--mount", *inside])
    make_network()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        deployment(make_tiny_model("llama", Path(folder))) as router,
    ):
        cases = [make_case(router, random.Random(seed)) for seed in range(20)]
        results = {name: under_cut(router, cases, *commands) for name, commands in CUTS.items()}
    for name, (seen, healing) in results.items():
        print(f"Cut {name}: {dict(seen)}; handoffs resumed {healing:.1f} s after the mend")
    print("no page is held")
    sys.exit(any(key.startswith("FAILED") for seen, _ in results.values() for key in seen))


if __name__ == "__main__":
    main()
