"""The tests marked `gpu`. Each file has its own process, since a CUDA fault spoils a process."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.child import ROOT
from benchmarks.gpu.report import Report

NEEDS_GPU = re.compile(r"^(?:async )?def \w+\([^)]*\bgpu\b|\bmark\.gpu\b", re.MULTILINE)
KERNEL_TESTS = ROOT / "tests/engine_core/ops"
KERNEL_WORKERS = 3  # Each of those files gets this many, as its time goes to Triton's compiler.


def files() -> list[Path]:
    tests = ROOT.glob("tests/**/test_*.py")
    return sorted(path for path in tests if NEEDS_GPU.search(path.read_text()))


def run(report: Report) -> None:
    if report.emulated:
        report.row("Tests marked `gpu`", "skipped, as the test suite emulates them")
        return
    paths = files()
    with ThreadPoolExecutor(len(paths)) as threads:
        list(threads.map(partial(run_file, report), paths))


def run_file(report: Report, path: Path) -> None:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--timeout=100"]
    command += ["-p", "no:cacheprovider", f"--basetemp={tempfile.mkdtemp()}", str(path)]
    if path.is_relative_to(KERNEL_TESTS) and find_spec("xdist"):
        command.append(f"--numprocesses={KERNEL_WORKERS}")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    last = ""
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as pytest:
        assert pytest.stdout
        for last in pytest.stdout:
            sys.stdout.write(f"{path.stem}: {last}")
    # pytest is content when it has skipped everything, as it does if it finds no GPU.
    passed = pytest.returncode == 0 and "passed" in last
    report.verdict(path.name, re.sub(r", \d+ (deselected|warnings?)", "", last), "all pass", passed)
