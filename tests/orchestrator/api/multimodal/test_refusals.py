"""Bad images, bad payloads and unlisted hosts, none of which may reach a worker."""

import base64
import struct
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from engine_core.config.model import ModelConfig
from orchestrator.api import multimodal as inputs
from orchestrator.api.core.service import Service
from tests.support.images import EDGE, IMAGE_TOKEN_ID, TILE_TOKENS, data_url, encoded, noise
from tests.support.rig import make_variant
from tests.support.scripted_pools import ScriptedPools, eventually, http_endpoint
from tests.support.tiny_models import make_tiny_model
from wire_protocol.config import limits
from wire_protocol.errors import StartupError

PNG = encoded(noise(30, 30))


def service_for(folder, hosts=()):
    return Service(ScriptedPools(), folder, ModelConfig.load(folder), "tiny", hosts)


class Images(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        port = self.server.server_port
        moves = {
            "/moved": "/image",
            "/loop": "/loop",
            "/away": f"http://localhost:{port}/image",
        }
        if self.path == "/stalls":
            self.server.finished.wait()
            return
        self.send_response(302 if self.path in moves else 404 if self.path == "/gone" else 200)
        self.send_header("Location", moves.get(self.path, ""))
        self.end_headers()
        self.wfile.write(PNG * (3 if self.path == "/large" else 1))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Images) as server:
        server.asked, server.finished = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture(scope="module")
def endpoint(folder, host):
    with http_endpoint(service_for(folder, [f"127.0.0.1:{host.server_port}"])) as endpoint:
        endpoint.say([10, 11])
        yield endpoint


def refusal(endpoint, body, field):
    submitted = len(endpoint.pools.handles)
    answer = endpoint.call("/generate", body)
    assert (answer.status, answer.json["error"]["param"]) == (400, field), answer.body
    assert len(endpoint.pools.handles) == submitted
    return answer.json["error"]["message"]


def test_a_model_with_per_layer_embeddings_takes_no_input_embeds(tmp_path):
    with http_endpoint(service_for(make_variant("gemma4-small", tmp_path))) as endpoint:
        assert "per-layer" in refusal(endpoint, {"input_embeds": [[0.0] * 64]}, "input_embeds")


def showing(*urls):
    return {"text": "<image>" * len(urls), "image_data": list(urls)}


def claiming_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (showing(data_url(b"words")), "none of PNG"),
        (showing(data_url(encoded(noise(9, 9), "TIFF"))), "none of PNG"),
        (showing(data_url(PNG[:-500])), "damaged"),
        (showing(data_url(claiming_size(9000, 9000))), "81000000 pixels"),
        (showing(data_url(claiming_size(60_000, 60_000))), "pixels"),
        (showing(data_url(claiming_size(1_000_000, 1))), "along one side"),
        (showing("data:image/png;base64,@@é"), "base64"),
        (showing("data:image/svg+xml,<svg/>"), "not base64"),
        (showing("file:///image.png"), "not data:, http: or https:"),
        (showing("http://[broken"), "could not be fetched"),
        (showing(*[data_url(PNG)] * (limits.MAX_IMAGES + 1)), "129 images"),
        (showing(*[data_url(PNG)] * 26), "260 or more tiles"),
        ({"text": ["<image>"] * 26, "image_data": data_url(PNG)}, "tiles"),
        (showing(data_url(PNG)) | {"text": "no marker"}, "<image> 0 time"),
        (showing(data_url(PNG)) | {"multimodal_inputs": [[]]}, "cannot be combined"),
    ],
)
def test_a_bad_image_is_refused(endpoint, body, cause):
    assert cause in refusal(endpoint, body, "image_data")


@pytest.mark.parametrize("path", ["/image", "/moved"])
def test_a_listed_host_gives_the_same_image_as_its_bytes(endpoint, host, path):
    digests = []
    for source in (host.url + path, data_url(PNG), base64.encodebytes(PNG).decode()):
        assert endpoint.call("/generate", showing(source)).status == 200
        digests.append(endpoint.pools.last.input_digests)
    assert digests[0] == digests[1] == digests[2] != []


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/gone", "404"), ("/loop", "redirects"), ("/large", "bytes"), ("/stalls", "took more")],
)
def test_a_fetch_is_bounded(endpoint, host, monkeypatch, path, cause):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 2 * len(PNG))
    if path == "/stalls":
        monkeypatch.setattr(limits, "IMAGE_FETCH_SECONDS", 0.1)
    assert cause in refusal(endpoint, showing(host.url + path), "image_data")


def test_an_unlisted_host_is_never_asked(endpoint, host, folder):
    host.asked.clear()
    unlisted = f"localhost:{host.server_port}"
    for url in (f"http://{unlisted}/image", f"{host.url}@{unlisted}/image", host.url + "/away"):
        assert "--image-hosts" in refusal(endpoint, showing(url), "image_data")
    for listed in ([], ["127.0.0.1:1"]):
        with http_endpoint(service_for(folder, listed)) as other:
            assert "--image-hosts" in refusal(other, showing(host.url + "/image"), "image_data")
    assert host.asked == ["/away"]


@pytest.mark.parametrize("entry", ["http://localhost", "*.localhost", "localhost:port", ""])
def test_a_bad_host_stops_the_start(folder, entry):
    with pytest.raises(StartupError, match="--image-hosts"):
        service_for(folder, [entry])


def test_a_missing_extra_is_named(folder, monkeypatch):
    service_for(folder)
    for module in ("images", "tiling"):
        monkeypatch.delitem(sys.modules, f"{inputs.__name__}.{module}")
        monkeypatch.delattr(inputs, module)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(StartupError, match=r"twinpool\[vision\]"):
        service_for(folder)


def test_images_are_turned_away_while_too_many_tiles_are_held(folder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_TILES", 10)
    with http_endpoint(service_for(folder)) as endpoint:
        endpoint.say([10, 11], pause_after=1)
        holder = endpoint.send("/generate", showing(data_url(PNG)))
        eventually(lambda: endpoint.pools.handles)
        assert endpoint.call("/generate", showing(data_url(PNG))).status == 429
        holder.close()


def payload(*after_feature, modality=1, offsets=((1, TILE_TOKENS),), items=1, **tensor):
    values = tensor.get("values", np.zeros((3, EDGE, EDGE), np.float32))
    feature = [
        tensor.get("dtype", "float32"),
        tensor.get("shape", values.shape),
        tensor.get("data", base64.b64encode(values.tobytes()).decode()),
    ]
    item = [modality, 5, 1_000_005, offsets, feature, *after_feature]
    ids = [10, *[1_000_005] * TILE_TOKENS, 11]
    return {"input_ids": ids, "multimodal_inputs": [[item] * items]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (payload(modality=2), "modality"),
        (payload(offsets=None), "offsets"),
        (payload(offsets=[(0, TILE_TOKENS - 1)]), "cover text"),
        (payload(offsets=[(1, TILE_TOKENS - 1)]), "25 positions"),
        (payload(offsets=[(1, 10), (11, TILE_TOKENS)]), "25 positions"),
        (payload(offsets=[(-TILE_TOKENS, -1)]), "outside the prompt"),
        (payload(offsets=[(5, TILE_TOKENS + 4)]), "outside the prompt"),
        (payload(items=2), "overlap"),
        (payload(shape=[EDGE, EDGE, 3]), "shape"),
        (payload(shape=[-1, -1, 3, EDGE, EDGE]), "shape"),
        (payload(shape=[2**40, 3, EDGE, EDGE]), "tiles"),
        (payload(dtype="int32"), "dtype"),
        (payload(dtype="float16"), "bytes"),
        (payload(data=1), "raw bytes"),
        (payload(values=np.full((3, EDGE, EDGE), np.nan, np.float32)), "value outside"),
        (payload({"shm_name": "a"}), "feature_shm"),
        (payload(None, {"grid": ["int64", [0], ""]}), "model_specific_data"),
        (payload() | {"multimodal_inputs": [*payload()["multimodal_inputs"], 3]}, "im_token_id"),
        (
            payload() | {"multimodal_inputs": [*payload()["multimodal_inputs"], *[None] * 4, 1]},
            "mrope_position_delta_scalar",
        ),
    ],
)
def test_a_bad_payload_is_refused(endpoint, body, cause):
    assert cause in refusal(endpoint, body, "multimodal_inputs")


def test_ids_must_agree_with_the_payload(endpoint):
    unpadded = [10, *[IMAGE_TOKEN_ID] * TILE_TOKENS, 11]
    assert endpoint.call("/generate", payload() | {"input_ids_unpadded": unpadded}).status == 200
    for wrong in ([], unpadded[:3], [*unpadded, 11], [12, *unpadded[1:]]):
        refusal(endpoint, payload() | {"input_ids_unpadded": wrong}, "input_ids_unpadded")
    ends_with_tile = payload() | {"input_ids": unpadded[:-1], "input_ids_unpadded": unpadded[:3]}
    refusal(endpoint, ends_with_tile, "input_ids_unpadded")
    refusal(endpoint, payload() | {"input_ids": [1_000_005] * (TILE_TOKENS + 2)}, "input_ids")


def test_a_plain_model_refuses_every_other_input(tmp_path):
    with http_endpoint(service_for(make_tiny_model("llama", tmp_path))) as endpoint:
        assert "only text" in refusal(endpoint, showing(data_url(PNG)), "image_data")
        assert "only text" in refusal(endpoint, payload(), "multimodal_inputs")
        for field, value in {"input_multi_ids": [[1]], "input_extra_infos": [{"a": 1}]}.items():
            assert "this model takes" in refusal(endpoint, {"text": "a", field: value}, field)


def test_base64_may_lack_its_padding_or_use_the_alphabet_of_urls(endpoint):
    padded = PNG + b"\0" * ((1 - len(PNG)) % 3)
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        assert (
            endpoint.call("/generate", showing(encode(padded).decode().rstrip("="))).status == 200
        )


def test_only_images_mark_a_place_in_a_chat(endpoint):
    image = {"type": "image_url", "image_url": {"url": data_url(PNG), "detail": "low"}}
    call = {"id": "1", "function": {"name": "f", "arguments": '{"<image>": "<image>"}'}}
    messages = [
        {"role": "system", "content": "<image>"},
        {"role": "assistant", "content": "An <image> tag", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [image]},
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": "<image>"}}]
    ids = endpoint.call("/tokenize", {"messages": messages, "tools": tools}).json["tokens"]
    assert ids.count(IMAGE_TOKEN_ID) == TILE_TOKENS
