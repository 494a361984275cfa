"""What this process may use of its machine, within its CPU affinity and its cgroups' limits."""

import math
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

Core = tuple[int, ...]  # These are the logical CPUs of one physical core.

ACCELERATOR_LABEL = "ray.io/accelerator-type"
# Ray names a node's GPUs but not their memory. This is the least that each is sold with, in MiB.
GPU_MEBIBYTES = {
    **dict.fromkeys(("A10", "A10G", "L4"), 22_731),
    "A30": 24_576,
    **dict.fromkeys(("A100", "A800"), 40_960),
    **dict.fromkeys(("A40", "L20", "L40", "L40S"), 46_068),
    **dict.fromkeys(("H100", "H800"), 81_559),
    **dict.fromkeys(("H20", "GH200", "RTX-PRO-6000"), 97_871),
    "H200": 143_771,
    **dict.fromkeys(("B200", "GB200"), 183_359),
    **dict.fromkeys(("B300", "GB300"), 275_040),
}


@dataclass(frozen=True)
class Card:
    uuid: str
    memory: int
    free_memory: int


@dataclass(frozen=True)
class Machine:
    cores: tuple[Core, ...]
    free_memory: int
    cpu_quota: float = math.inf  # This is the CPU time allowed, in cores.
    gpus: tuple[Card, ...] = ()


def detect_machine(root: Path = Path("/"), *, own_torch: bool = True) -> Machine:
    cgroups = list(_cgroups(root))
    return Machine(
        cores=physical_cores(os.sched_getaffinity(0), root),
        free_memory=int(min([psutil.virtual_memory().available, *map(_memory_left, cgroups)])),
        cpu_quota=min(map(_cpu_quota, cgroups), default=math.inf),
        gpus=detect_gpus(own_torch=own_torch),
    )


def detect_gpus(*, own_torch: bool = True) -> tuple[Card, ...]:
    """Finds the GPUs that torch could use, without importing it. Another engine has its own."""
    if not shutil.which("nvidia-smi") or (own_torch and metadata.version("torch").endswith("+cpu")):
        return ()
    query = ["--query-gpu=uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]
    listing = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True)
    if listing.returncode:  # The tool is installed, but there is no driver or no card.
        return ()
    return visible_gpus(listing.stdout, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible_gpus(listing: str, visible: str | None) -> tuple[Card, ...]:
    """Applies CUDA_VISIBLE_DEVICES: indices or starts of UUIDs, up to one that names nothing."""
    cards = []
    for line in listing.splitlines():
        uuid, *sizes = line.split(", ")
        # A card that shares the host's memory reports none of its own.
        unified = psutil.virtual_memory().available
        cards.append(Card(uuid, *(int(x) << 20 if x.isdigit() else unified for x in sizes)))
    if visible is None:
        return tuple(cards)
    chosen: list[Card] = []
    for name in map(str.strip, visible.split(",")):
        named = [c for i, c in enumerate(cards) if name == str(i) or c.uuid.startswith(name or "?")]
        if not named:
            break
        chosen.append(named[0])
    return tuple(dict.fromkeys(chosen))


def labelled_gpu_memory(labels: Mapping[str, str]) -> int | None:
    """Returns the bytes on each GPU of a Ray node with these labels, if they name a known card."""
    mebibytes = GPU_MEBIBYTES.get(labels.get(ACCELERATOR_LABEL, ""))
    return mebibytes and mebibytes << 20


def physical_cores(cpus: set[int], root: Path) -> tuple[Core, ...]:
    """Groups SMT siblings, and keeps the cores of one socket next to each other."""
    cores: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(cpus):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        package = _read(topology / "physical_package_id")
        siblings = _read(topology / "thread_siblings_list") or str(cpu)
        cores.setdefault((package, siblings), []).append(cpu)
    return tuple(tuple(cores[key]) for key in sorted(cores, key=lambda key: key[0]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(root: Path) -> Iterator[Path]:
    """Yields the folders of our cgroups and their ancestors, as any of them may set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / folder


def _cpu_quota(cgroup: Path) -> float:
    version_1 = [_read(cgroup / "cpu.cfs_quota_us"), _read(cgroup / "cpu.cfs_period_us")]
    quota, period = _read(cgroup / "cpu.max").split() or version_1
    return int(quota) / int(period) if quota.isdigit() else math.inf


def _memory_left(cgroup: Path) -> float:
    limit = _read(cgroup / "memory.max") or _read(cgroup / "memory.limit_in_bytes")
    if not limit.isdigit():
        return math.inf
    used = _read(cgroup / "memory.current") or _read(cgroup / "memory.usage_in_bytes")
    stats = dict(line.split() for line in _read(cgroup / "memory.stat").splitlines())
    # Cached files count as used, but the kernel gives them up on demand.
    cached = sum(
        int(stats.get(f"total_{name}", stats.get(name, 0)))
        for name in ("active_file", "inactive_file")
    )
    return int(limit) - int(used or 0) + cached
