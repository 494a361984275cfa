"""A two-stream model, installed as a plug-in, across a real handoff."""

import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_core.config.model import ModelConfig
from engine_core.runner.engine import Engine
from tests.support import oracle, second_stream
from tests.support.live import live_endpoint
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import StartupError

HOOK = {
    "name": "second-stream",
    "takes": ["input_multi_ids", "input_extra_infos"],
    "options": {"vocab_size": 8},
}
TABLE = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)) / 4
PROMPT, NEW_TOKENS = list(range(10, 80)), 20


@pytest.fixture(scope="module", autouse=True)
def plug_in(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    info = site / "second_stream-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: second-stream\nVersion: 1\n")
    entry = f"second-stream = {second_stream.__name__}:SecondStream"
    (info / "entry_points.txt").write_text(f"[twinpool.input_hooks]\n{entry}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield


def make_model(folder, table=TABLE, **hook):
    path = make_tiny_model("llama", folder, input_hook=HOOK | hook) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights | {"input_hook.table.weight": table}, path)
    return folder


@pytest.fixture(scope="module")
def endpoint(plug_in, tmp_path_factory):
    with live_endpoint(make_model(tmp_path_factory.mktemp("model"))) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return make_tiny_model("llama", tmp_path_factory.mktemp("plain"))


def body(stream, gain, choices=1):
    return {
        "input_ids": PROMPT,
        "input_multi_ids": [stream],
        "input_extra_infos": [{"gain": gain}],
        "sampling_params": {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "n": choices},
        "return_logprob": True,
    }


@torch.no_grad()
def assert_matches(plain, answer, stream, gain):
    ids = PROMPT + answer["output_ids"]
    embedded = oracle.embeddings(plain, ids) + gain * TABLE[stream]
    logprobs = oracle.reference_model(plain)(inputs_embeds=embedded[None]).logits[0].log_softmax(-1)
    expected = [float(logprobs[at - 1, ids[at]]) for at in range(len(PROMPT), len(ids))]
    reported = [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]
    assert reported == pytest.approx(expected, abs=0.03)


def random_stream(seed):
    return random.Random(seed).choices(range(8), k=len(PROMPT) + NEW_TOKENS)


def test_the_hook_shapes_prompt_and_output_across_a_handoff(endpoint, plain):
    stream = random_stream(0)
    for answer in endpoint.post("/generate", body(stream, 0.7, choices=2)):
        assert_matches(plain, answer, stream, 0.7)
        route = answer["meta_info"]["route"]
        assert route["transferred_tokens"] > 0


def test_only_the_same_inputs_share_pages(endpoint, plain):
    cached = []
    for seed, gain in [(1, 1.0), (2, 1.0), (1, 0.5), (1, 1.0)]:
        answer = endpoint.post("/generate", body(random_stream(seed), gain))
        assert_matches(plain, answer, random_stream(seed), gain)
        cached.append(answer["meta_info"]["cached_tokens"])
    assert cached == [0, 0, 0, 64]


@pytest.mark.parametrize("stream", [[8], [0] * (len(PROMPT) + 3) + [8], [2**31]])
def test_a_bad_stream_is_refused_by_name(endpoint, stream):
    answer = endpoint.call("/generate", body(stream, 1.0))
    assert (answer.status, answer.json["error"]["param"]) == (400, "input_multi_ids")


def load(folder: Path):
    return Engine(folder, ModelConfig.load(folder), pages=1)


def test_the_hook_is_part_of_the_fingerprint(tmp_path):
    first, second = make_model(tmp_path / "a"), make_model(tmp_path / "b", table=TABLE + 1)
    assert load(first).fingerprint != load(second).fingerprint


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ({"name": "absent"}, "needs the input hook 'absent'"),
        ({"takes": ["input_sounds"]}, "input_hook"),
        ({"options": {}}, "vocab_size"),
        ({"options": {"vocab_size": 9}}, "input_hook.table.weight"),
    ],
)
def test_a_hook_that_cannot_work_stops_the_start(tmp_path, hook, cause):
    with pytest.raises(StartupError, match=cause):
        load(make_model(tmp_path, **hook))
