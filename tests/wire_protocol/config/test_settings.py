import re
from pathlib import Path

import pytest

from wire_protocol.config.settings import (
    RouteSettings,
    ServeSettings,
    WorkerSettings,
    flag,
    options_of,
)
from wire_protocol.config.sources import load_settings
from wire_protocol.errors import StartupError


@pytest.fixture
def load_file(tmp_path):
    def load(name, text, flags=None, environment=None):
        (tmp_path / name).write_text(text)
        return load_settings(flags or {}, environment or {}, tmp_path / name)

    return load


def test_flags_beat_variables_which_beat_the_file(load_file):
    settings = load_file(
        "a.yaml",
        "model: m\nport: 1\nprefill: 1\ndecode: 1",
        flags={"port": "3", "prefill": None},
        environment={"TWINPOOL_PORT": "2", "TWINPOOL_PREFILL": "2"},
    )
    assert (settings.port, settings.prefill, settings.decode, settings.dp_size) == (3, 2, 1, 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'model = "m"\ndp-size = 2\nmax_model_len = 64\nno-auth = true'),
        ("a.yml", "model: m\ndp_size: 2\nmax-model-len: 64\nno_auth: true"),
        ("a.YAML", "\ufeff---\r\n{model: 'm', dp-size: '2', max-model-len: 64, no-auth: True}\r\n"),
    ],
)
def test_every_spelling_means_the_same(load_file, name, text):
    flags = {"model": "m", "dp_size": "2", "max_model_len": "64", "no_auth": True}
    assert load_file(name, text) == load_settings(flags, {})


def test_files_and_variables_take_the_names_of_other_engines(load_file):
    settings = load_file(
        "a.yaml",
        "model: m\nprefill: 0\ntensor-parallel-size: 2\ngpu-memory-utilization: 0.9",
        environment={"TWINPOOL_DATA_PARALLEL_SIZE": "3", "TWINPOOL_MAX_NUM_SEQS": "64"},
    )
    assert (settings.prefill, settings.tp_size, settings.dp_size) == (0, 2, 3)
    assert (settings.gpu_memory_utilization, settings.max_num_seqs) == (0.9, 64)


def test_the_model_may_be_given_as_model_path(load_file):
    assert load_settings({"model": None, "model_path": "m"}, {}).model == "m"
    assert load_file("a.yaml", "model-path: m").model == "m"


def test_overrides_are_json_or_a_mapping(load_file):
    text = '{"a": {"b": 1e6, "c": "1"}, "d": [2, null], "e": false}'
    for settings in (
        load_settings({"model": "m"}, {"TWINPOOL_HF_OVERRIDES": text}),
        load_file("a.yaml", f"model: m\nhf-overrides: '{text}'"),
        load_file("a.yaml", "model: m\nhf-overrides:\n a: {b: 1e6, c: '1'}\n d: [2, ~]\n e: no"),
    ):
        assert settings.hf_overrides == {"a": {"b": 1e6, "c": "1"}, "d": [2, None], "e": False}


def test_yaml_values_are_taken_as_typed(load_file):
    settings = load_file("a.yaml", "model: no\napi-key: 0123\nserved-model-name: 1.10\ntls-key:")
    assert (settings.model, *settings.api_key, *settings.served_model_name) == (
        "no",
        "0123",
        "1.10",
    )
    assert settings.tls_key is None


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "dp-sise: 2", "Unknown key 'dp-sise' in .*a.yaml. Did you mean 'dp-size'"),
        ("a.toml", "[server]\nport = 1", "Unknown key 'server'"),
        ("a.yaml", "dp-size: 2\ndp_size: 3", "'dp_size' appears twice"),
        ("a.yaml", "tp-size: 2\ntensor-parallel-size: 4", "appears twice"),
        ("a.yaml", "port: [1]", "Bad value for 'port'"),
        ("a.yaml", "root-path: /a\ntp: 2", "'root-path' .*Not supported.*'tp' .*Use --tp-size"),
        ("a.yaml", "hf-overrides: &a {b: *a}", "contains itself"),
        ("a.toml", "hf-overrides = {a = 2020-01-01}", "Bad value for 'hf-overrides'"),
        ("a.yaml", "- port", "must map options to values"),
        ("a.toml", "port = true", "Bad value for 'port'"),
        ("a.toml", "port = ", "Cannot read the config file"),
        ("a.ini", "port = 1", "must end in"),
        ("a.yaml", "", "Name a model"),
    ],
)
def test_a_bad_file_is_explained(load_file, name, text, message):
    with pytest.raises(StartupError, match=message):
        load_file(name, text)


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ({"port": "70000"}, {}, "--port.*65535"),
        ({"dp_size": "0"}, {}, "--dp-size.*>= 1"),
        ({"prefill": "-1"}, {}, "--prefill.*>= 0"),
        ({"decode": "0"}, {}, "--decode.*>= 1"),
        ({"max_num_seqs": "0"}, {}, "--max-num-seqs.*>= 1"),
        ({"gpu_memory_utilization": "90"}, {}, "--gpu-memory-utilization.*<= 1"),
        ({"gpu_memory_utilization": "nan"}, {}, "--gpu-memory-utilization"),
        ({"allowed_origins": ["a.example"]}, {}, "--allowed-origins"),
        ({"allowed_origins": ["https://a.example/app"]}, {}, "--allowed-origins"),
        ({"api_key": ["k", " "]}, {}, "--api-key"),
        ({"hf_overrides": "{a: 1}"}, {}, "--hf-overrides. JSON is malformed"),
        ({"hf_overrides": "[1]"}, {}, "--hf-overrides. Expected `object`"),
        ({"drain_timeout": "-1"}, {}, "--drain-timeout.*>= 0"),
        ({"draft_revision": "v1"}, {}, "needs --draft-model"),
        ({"api_key": ""}, {}, "--api-key"),
        ({"transport": "udp"}, {}, "--transport. Choose from auto, cuda-ipc, nixl, shm, tcp"),
        ({"api_key": "k", "no_auth": True}, {}, "contradict"),
        ({}, {"TWINPOOL_DECODE": "two"}, "TWINPOOL_DECODE. Expected `int`"),
        ({}, {"TWINPOOL_APIKEY": "k"}, "Did you mean TWINPOOL_API_KEY"),
    ],
)
def test_a_bad_value_names_its_source(flags, environment, message):
    with pytest.raises(StartupError, match=message):
        load_settings({"model": "m", **flags}, environment)


def test_variables_that_kubernetes_adds_are_not_options():
    environment = {
        "TWINPOOL_PORT": "tcp://10.96.0.7:80",
        "TWINPOOL_SERVICE_HOST": "10.96.0.7",
        "TWINPOOL_SERVICE_PORT": "80",
        "TWINPOOL_PORT_80_TCP_PORT": "80",
    }
    assert load_settings({"model": "m"}, environment) == load_settings({"model": "m"}, {})


def test_a_key_loses_the_newline_that_no_header_could_carry():
    assert load_settings({"model": "m"}, {"TWINPOOL_API_KEY": "sesame\n"}).api_key == ("sesame",)
    with pytest.raises(StartupError, match="TWINPOOL_API_KEY"):
        load_settings({"model": "m"}, {"TWINPOOL_API_KEY": "\n"})


def test_yamls_own_booleans_and_numbers_are_read(load_file):
    text = "model: m\nno-auth: yes\nlog-requests: Off\ngap-target: .05\nmax-model-len: 32_768"
    settings = load_file("a.yaml", text)
    assert (settings.no_auth, settings.log_requests) == (True, False)
    assert (settings.gap_target, settings.max_model_len) == (0.05, 32768)


@pytest.mark.parametrize("option", ["api_key", "served_model_name"])
def test_one_key_or_name_keeps_its_commas_and_a_list_repeats(load_file, option):
    def read(text="", **more):
        return getattr(load_file("a.yaml", f"model: m\n{text}", **more), option)

    variable = f"TWINPOOL_{option.upper()}"
    assert read(f"{option}: a,b c") == read(environment={variable: "a,b c"}) == ("a,b c",)
    assert read(f"{option}: ['a,b', c]") == read(flags={option: ["a,b", "c"]}) == ("a,b", "c")
    assert read(environment={variable: "a,b\nc\n"}) == ("a,b", "c")


@pytest.mark.parametrize("option", ["api_key", "admin_key", "cluster_secret"])
def test_an_empty_or_unexpanded_secret_stops_the_start(load_file, option):
    variable = f"TWINPOOL_{option.upper()}"
    for value in ("", "''", "null", "[]", "[k, ~]", "${API_KEY}", "$API_KEY", "sk-$(KEY)"):
        with pytest.raises(StartupError, match=f"'{option}' in .*(is empty|names a variable)"):
            load_file("a.yaml", f"model: m\n{option}: {value}")
    for value in ("", "${API_KEY:-}"):
        with pytest.raises(StartupError, match=variable):
            load_settings({"model": "m"}, {variable: value})
    filled = load_file("a.yaml", f"model: m\n{option}:", environment={variable: "pa$$word"})
    assert "pa$$word" in getattr(filled, option)


def test_a_key_is_never_printed(load_file):
    assert "sesame" not in repr(load_settings({"model": "m", "api_key": "sesame"}, {}))
    with pytest.raises(StartupError, match="line 2") as caught:
        load_file("a.yaml", "model: m\napi-key: sesame: x")
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("kind", [ServeSettings, WorkerSettings, RouteSettings])
def test_every_option_is_in_the_manual(kind):
    docs = Path(__file__).parents[3] / "docs"
    manual = (docs / "configuration.md").read_text() + (docs / "without-ray.md").read_text()
    assert {flag(name) for name in options_of(kind)} <= set(re.findall(r"`(--[a-z-]+)", manual))
