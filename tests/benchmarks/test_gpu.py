import json
import subprocess
import sys

import psutil
import pytest

from benchmarks.gpu import tests as gpu_tests
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.child import ROOT
from benchmarks.gpu.stages import Stage, waves


def stage(name, seconds=300, gib=None):
    return Stage(name, f"tests.support.gpu_stages:{name}", seconds, gib)


def check(out, *arguments, **options):
    status = main(["--emulated", "--out", str(out), *arguments], **options)
    return status, json.loads((out / "results.json").read_text())["stages"]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("name", "figure"),
    [
        ("tests", "Tests marked `gpu`"),
        ("parity", "qwen3_moe in fp8"),
        ("pool", "The last pages of a full pool"),
        ("nccl", "One-rank NCCL broadcast and all-reduce, in a graph"),
        ("ipc", "A decode step's products beside that pull by cuda-ipc"),
        ("sweep", "Tilings that gave wrong results"),
        ("speed", "Qwen3-30B-A3B, prefill of 14"),
        ("host", "Longest collector pause in 40 steps"),
        ("soak", "Pages held at the end"),
        ("served", "2 streams over HTTP, 20 in and 8 out"),
    ],
)
def test_each_stage_passes_on_the_emulator(name, figure, tmp_path):
    status, found = check(tmp_path, "--only", name)
    assert status == 0, (tmp_path / "check.log").read_text()
    assert found[name]["rows"][-1]["figure"] == figure


def test_it_goes_on_past_every_kind_of_failure(tmp_path, capsys):
    stages = [stage("crash"), stage("absent"), stage("hang", seconds=0), stage("wrong")]
    status, found = check(tmp_path, stages=stages)
    assert status == 1
    assert {name: outcome["status"] for name, outcome in found.items()} == {
        "crash": "crashed",
        "absent": "crashed",
        "hang": "timed out",
        "wrong": "failed",
    }
    assert has_ended(found["crash"]["details"]["pid"])
    table = capsys.readouterr().out
    assert "| Answer | ValueError: not that | no error | FAILED |\n| Next answer |" in table
    assert "has no attribute 'absent'" in table


def test_a_missed_speed_target_is_no_failure(tmp_path, capsys):
    status, found = check(tmp_path, "--only", "slow", stages=[stage("wrong"), stage("slow")])
    assert (status, list(found)) == (0, ["slow"])
    assert found["slow"]["details"] == {"interpreted": "1"}
    assert "| Speed | 9 ms | 1 ms | missed |" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["check.log", "results.json"]
    assert "[slow] a line for the log" in (tmp_path / "check.log").read_text()


def test_an_unknown_stage_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--tiny", "--only", "soak,sock"])
    assert "no stage 'sock'" in capsys.readouterr().err


def test_stages_share_the_card_only_if_they_fit_and_time_nothing():
    a, b, c, timed, d = map(stage, "abctd", [1] * 5, [30, 40, 20, None, 1])
    assert waves([a, b, c, timed, d], card_gib=80) == [[a, b], [c], [timed], [d]]


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("benchmarks.gpu.__main__", "torch"),
        ("worker_host.distributed.tp_group, tests.conftest, tests.support.server", "ray"),
    ],
)
def test_what_it_does_not_import(modules, absent):
    code = f"import sys, {modules}; sys.exit({absent!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_it_finds_the_tests_that_need_a_gpu():
    names = {path.name for path in gpu_tests.files()}
    assert {"test_cuda_kernels.py", "test_transports.py", "test_rounded.py"} <= names
    assert not names & {"test_gpu.py", "test_gpu_layout.py", "test_shards.py"}
