"""Runs the mock vLLM from the command line that `serve --engine vllm` makes for the real one."""

import argparse
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from tokenizers import Tokenizer

from tests.support import mock_engines, mock_vllm
from tests.support.loops import background_loop


def stand_in_python(folder):
    """Returns an interpreter for --engine-python, which has any module and runs this file."""
    python, root = folder / "python", Path(__file__).parents[2]
    python.write_text(
        f'#!/bin/sh\n[ "$1" = -c ] && exit\nshift 2\n'
        f'PYTHONPATH="{root}" exec "{sys.executable}" -m {__name__} "$@"\n'
    )
    python.chmod(0o755)
    return python


class HeldInFiles:
    """Stands in for the path that KV takes between processes."""

    def __init__(self, folder):
        self._folder = folder

    def __setitem__(self, name, prompt):
        (self._folder / f"kv-{name}").write_text(json.dumps(prompt))

    def pop(self, name, default=None):
        path = self._folder / f"kv-{name}"
        return json.loads(path.read_text()) if path.exists() else default


def main():
    parser = argparse.ArgumentParser(prog="vllm", allow_abbrev=False)
    parser.add_argument("model", type=Path)
    for name in ("--port", "--data-parallel-size"):
        parser.add_argument(name, type=int)
    parser.add_argument("--kv-transfer-config.kv_role", dest="kv_role")
    parser.add_argument("--dtype", choices=["float32"])
    parser.add_argument("--headless", action="store_true")
    given, _ = parser.parse_known_args()

    mock_engines.KEY = mock_vllm.KEY = os.environ["VLLM_API_KEY"]
    core = subprocess.Popen(["sleep", "600"])
    print("The engine is loading")
    if given.headless:
        threading.Event().wait()
    role = "prefill" if given.kv_role == "kv_producer" else "decode"
    tokenizer = Tokenizer.from_file(str(given.model / "tokenizer.json"))
    shared = {"held": HeldInFiles(given.model)}
    with background_loop() as loop:
        worker = mock_vllm.TokenVllm(
            loop, role, shared, given.model, tokenizer, given.data_parallel_size
        )
        worker.port = given.port
        with worker:
            core.wait()  # vLLM's server ends with its engine core.


if __name__ == "__main__":
    main()
