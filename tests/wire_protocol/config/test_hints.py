import re
from pathlib import Path

import pytest

from wire_protocol.config.hints import FOREIGN_FLAGS, as_option, hint_for
from wire_protocol.config.settings import ALIASES, COMMANDS, flag, options_of

OPTIONS = {name for kind in COMMANDS.values() for name in options_of(kind)} | ALIASES.keys()


def hint(name, command="serve"):
    return hint_for(name, options_of(COMMANDS[command]), flag)


def test_the_manual_has_the_same_rows():
    manual = (Path(__file__).parents[3] / "docs/configuration.md").read_text()
    section = manual.partition("## Coming from vLLM or SGLang")[2].partition("\n## ")[0]
    assert [line for line in section.splitlines() if line.startswith("| `")] == [
        f"| {', '.join(f'`{name}`' for name in names.split())} | {text} |"
        for names, text in FOREIGN_FLAGS.items()
    ]


def test_each_row_is_for_flags_that_serve_lacks_and_points_to_flags_that_exist():
    for names, text in FOREIGN_FLAGS.items():
        assert set(map(as_option, re.findall(r"`(--[a-z-]+)", text))) <= OPTIONS
        for name in set(names.split()) - {"--model"}:
            assert hint(name) == text.replace("`", "") + "."


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("--prot", "--port"),
        ("--apikey", "--api-key"),
        ("--api-keys", "--api-key"),
        ("--tp_size", "--tp-size"),
        ("--dp-sise", "--dp-size"),
        ("--tensor-paralel-size", "--tensor-parallel-size"),
        ("--hf-overrides.rope_theta", "--hf-overrides"),
    ],
)
def test_a_slip_is_put_right(given, meant):
    assert hint(given) == f"Did you mean {meant}?"


@pytest.mark.parametrize(
    "given", ["--auth", "--no-path", "--no-oauth", "--cp-size", "--cors", "--prefix", "--tls-ca"]
)
def test_nothing_unsafe_or_unrelated_is_guessed(given):
    assert {hint(given, command) for command in COMMANDS} == {"See --help."}


def test_an_option_of_another_command_is_placed():
    assert hint("--role") == "It is an option of twinpool worker."
    assert hint("--tensor-parallel-size", "route").endswith("twinpool serve and worker.")
