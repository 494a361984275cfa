import json
import shlex
import socket
import subprocess
import sys

import pytest

from orchestrator.server.progress import curl_line
from orchestrator.version import version
from tests.support.tiny_models import make_tiny_model
from wire_protocol.config.settings import ServeSettings, flag, options_of


def twinpool(*words, python=()):
    command = [sys.executable, *python, "-m", "orchestrator", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def refusal(*words):
    result = twinpool(*words)
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    return line


def test_help_lists_every_option_and_imports_nothing_slow():
    result = twinpool("serve", "--help", python=["-X", "importtime"])
    assert all(flag(name) in result.stdout for name in options_of(ServeSettings).keys() - {"model"})
    assert "--ttft-target S " in result.stdout and "--port N " in result.stdout
    assert "--gpu-memory-utilization F" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"aiohttp", "huggingface_hub", "numpy", "ray", "torch"}


def test_the_version_is_printed():
    assert twinpool("--version").stdout == f"twinpool {version()}\n"


def test_each_unknown_flag_gets_its_hint_and_no_value_is_shown():
    given = "--root-path /a --api-key -sesame --no-auth -tp 2 --apikey=sesame --seed -1"
    result = twinpool("serve", "m", *given.split())
    assert result.returncode == 2 and "sesame" not in result.stderr
    assert result.stderr.partition("Error: ")[2].splitlines() == [
        "No such option: --root-path. Not supported. Have the proxy strip its prefix.",
        "No such option: -tp. Use --tp-size.",
        "No such option: --apikey. Did you mean --api-key?",
        "No such option: --seed. Not supported. Give a seed in each request.",
    ]


def test_a_busy_port_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in refusal(
            "serve", "./absent", "--port", port
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "./absent does not exist"),
        (["--host", "0.0.0.0"], "Set --api-key, or --no-auth"),
        (["--prefill", "many"], "Bad value for --prefill"),
        (["--tensor-parallel-size", "0"], "Bad value for --tp-size"),
        (["--prefill", "0", "--disaggregate", "always"], "always needs a prefill pool"),
        (["--model-path", "other"], "--model-path is another spelling of MODEL"),
        (["--chat-template", "{{ messages }}"], "Put the template in a file"),
        (["--config", "absent.yaml"], "Cannot read the config file"),
    ],
)
def test_a_bad_start_is_one_line(options, message):
    assert message in refusal("serve", "./absent", "--port", 0, *options)


def test_a_length_beyond_the_model_is_one_line(tmp_path):
    model = make_tiny_model("llama", tmp_path)
    assert "2048 positions" in refusal("serve", model, "--port", 0, "--max-model-len", 4096)


def test_a_rank_that_cannot_load_fails_the_start_with_one_line(tmp_path):
    model = make_tiny_model("llama", tmp_path)
    (model / "model.safetensors").write_bytes(b"cut short")
    line = refusal("serve", model, "--port", 0)
    assert "could not start" in line and "model.safetensors" in line


def test_a_model_name_stays_text_in_the_curl_line():
    name = 'it\'s $(a) `b`\n"c"'
    words = shlex.split(curl_line("http://[::1]:1", name, chat=True, needs_key=False))
    assert json.loads(words[-1])["model"] == name
