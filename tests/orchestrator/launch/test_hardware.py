import math

import pytest

from orchestrator.launch.hardware import detect_machine, physical_cores


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_siblings_form_one_core_and_sockets_stay_together(tmp_path):
    for cpu in range(8):
        topology = {
            "physical_package_id": cpu % 2,
            "thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}",
        }
        write(tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology", topology)
    assert physical_cores(set(range(8)), tmp_path) == ((0, 4), (2, 6), (1, 5), (3, 7))
    assert physical_cores({1, 4, 5}, tmp_path) == ((4,), (1, 5))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/app",
            {
                "pod/cpu.max": "150000 100000",
                "pod/memory.max": 1000,
                "pod/memory.current": 700,
                "pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150",
                "pod/app/cpu.max": "max 100000",
                "pod/app/memory.max": "max",
            },
        ),
        (
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 150000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 700,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_count(tmp_path, membership, files):
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)
    machine = detect_machine(tmp_path)
    assert (machine.cpu_quota, machine.free_memory) == (1.5, 500)


def test_a_machine_that_shows_no_limits_has_none(tmp_path):
    machine = detect_machine(tmp_path)
    assert machine.cpu_quota == math.inf
    assert machine.cores and machine.free_memory > 0
