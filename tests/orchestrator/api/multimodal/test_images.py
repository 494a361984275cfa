"""Images through real ranks, against transformers."""

import base64
import threading

import pytest
import torch
from msgspec.structs import replace
from PIL import Image, ImageDraw

from engine_core.inputs.tower import VisionTower
from engine_core.loading.model_files import fetch_model
from engine_core.runner.model_runner import Runner
from orchestrator.text.chat import ImageInput
from tests.support import images
from tests.support.cluster import Answer, make_request
from tests.support.images import IMAGE_TOKEN_ID, TILE_TOKENS, data_url, noise
from tests.support.live import MODEL_NAME, live_endpoint

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
GREEDY["logit_bias"] = {str(IMAGE_TOKEN_ID): -100}  # which the reference would take for an image
SCORED = {"sampling_params": GREEDY, "return_logprob": True}
PAD = 1_000_007


@pytest.fixture(scope="module")
def endpoint(folder):
    with live_endpoint(folder) as endpoint:
        yield endpoint


@pytest.fixture
def tower_steps(monkeypatch):
    """For each step that ran the tower: its runner, and how many spans and tiles it had."""
    steps, local, run, encode = [], threading.local(), Runner.run, VisionTower.encode

    def counting_encode(*arguments):
        local.tiles += 1
        return encode(*arguments)

    def recording_run(runner, batch):
        local.tiles = 0
        results = run(runner, batch)
        if local.tiles:
            steps.append((runner, len(batch.spans), local.tiles))
        return results

    monkeypatch.setattr(VisionTower, "encode", counting_encode)
    monkeypatch.setattr(Runner, "run", recording_run)
    return steps


def assert_matches(folder, answer, prompt, pixels, penalty=1.0):
    meta = answer["meta_info"]
    entries = meta.get("input_token_logprobs", [None])[1:] + meta["output_token_logprobs"]
    expected = images.logprobs(folder, prompt, pixels, answer["output_ids"], penalty)
    assert meta["prompt_tokens"] == len(prompt)
    assert [entry[0] for entry in entries] == pytest.approx(expected[-len(entries) :], abs=0.01)


def test_two_images_match_transformers_one_tile_a_step_on_the_prefill_side(
    endpoint, folder, tower_steps
):
    text, shown = "Is <image> like <image>?", [noise(90, 50, 1), noise(20, 200, 2)]
    body = {"text": text, "image_data": [*map(data_url, shown)], "logprob_start_len": 0}
    prompt, pixels = images.processed(folder, text, shown)
    answer = endpoint.post("/generate", body | SCORED)
    assert_matches(folder, answer, prompt, pixels)
    assert answer["meta_info"]["route"]["transferred_tokens"] == len(prompt)
    assert tower_steps == [(tower_steps[0][0], 1, 1)] * len(pixels)


def test_only_the_same_pixels_share_pages(endpoint, folder, tower_steps):
    text = "Some words that come first. <image> And some more words, to fill the last page."
    first, second = noise(120, 40, 3), noise(120, 40, 3)
    second.putpixel((50, 20), (0, 0, 0))  # in the second of its three close-ups

    def ask(image):
        tower_steps.clear()
        answer = endpoint.post("/generate", {"text": text, "image_data": data_url(image)} | SCORED)
        assert_matches(folder, answer, *images.processed(folder, text, [image]))
        return answer["meta_info"]["cached_tokens"], len(tower_steps)

    prompt, _ = images.processed(folder, text, [first])
    second_tile = prompt.index(IMAGE_TOKEN_ID) + TILE_TOKENS + 2
    assert ask(first) == (0, 4)
    assert ask(first) == ((len(prompt) - 1) // 16 * 16, 0)
    assert ask(second) == (second_tile // 16 * 16, 4)  # its cached pages end inside the first tile


def wire_body(prompt, pixels, dtype):
    starts = [at for at, token in enumerate(prompt) if token == IMAGE_TOKEN_ID][::TILE_TOKENS]
    content = pixels.to(getattr(torch, dtype)).contiguous().view(torch.uint8).numpy().tobytes()
    feature = [dtype, list(pixels.shape), base64.b64encode(content).decode()]
    item = [1, 7, PAD, [[start, start + TILE_TOKENS - 1] for start in starts], feature]
    padded = [PAD if token == IMAGE_TOKEN_ID else token for token in prompt]
    return {"input_ids": padded, "multimodal_inputs": [[item], IMAGE_TOKEN_ID]} | SCORED


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_wire_inputs_are_told_apart_by_pixels_though_their_hashes_agree(endpoint, folder, dtype):
    for seed in (4, 5):
        prompt, pixels = images.processed(folder, "<image> What?", [noise(30, 100, seed)])
        answer = endpoint.post("/generate", wire_body(prompt, pixels, dtype))
        assert_matches(folder, answer, prompt, pixels.to(getattr(torch, dtype)).float())


@pytest.mark.parametrize("gives_unpadded", [True, False])
def test_pad_values_reach_neither_scores_nor_penalties(endpoint, folder, gives_unpadded):
    prompt, pixels = images.processed(folder, "<image> What?", [noise(30, 100, 6)])
    body = wire_body(prompt, pixels, "float32") | {"logprob_start_len": 0}
    body["sampling_params"] = GREEDY | {"repetition_penalty": 1.5}
    body["input_ids_unpadded"] = prompt if gives_unpadded else None
    answer = endpoint.post("/generate", body)
    assert [entry[1] for entry in answer["meta_info"]["input_token_logprobs"]] == prompt
    assert_matches(folder, answer, prompt, pixels, penalty=1.5)


def test_low_detail_is_one_tile_and_tokenize_counts_it(endpoint, folder):
    image = noise(100, 70, 7)
    part = {"type": "image_url", "image_url": {"url": data_url(image), "detail": "low"}}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}]
    prompt, pixels = images.processed(folder, "<image>Hi", [image], do_image_splitting=False)
    assert endpoint.post("/tokenize", {"messages": messages})["tokens"] == prompt

    body = {"messages": messages, "max_tokens": 1, "logprobs": True, "logit_bias": {"50": 100}}
    (entry,) = endpoint.post("/v1/chat/completions", body)["choices"][0]["logprobs"]["content"]
    assert entry["logprob"] == pytest.approx(
        images.logprobs(folder, prompt, pixels, [50])[-1], abs=0.01
    )


def test_a_users_text_cannot_spell_an_images_place(endpoint):
    def places(*texts):
        content = [{"type": "image_url", "image_url": {"url": data_url(noise(30, 30, 1))}}]
        content += [{"type": "text", "text": text} for text in texts]
        answer = endpoint.post("/tokenize", {"messages": [{"role": "user", "content": content}]})
        return answer["tokens"].count(IMAGE_TOKEN_ID)

    assert places("What is <image>?") == places("<ima", "ge>") == places("Hi") > 0


def test_a_sequence_with_an_image_continues_with_nothing_cached(endpoint, tower_steps):
    async def whole_and_continued():
        service, raw = endpoint.service, make_request([10, IMAGE_TOKEN_ID, 11], 12)
        shown = [ImageInput(data_url(noise(40, 120, 8)))]
        (raw,) = await service.inputs.with_images([(raw, shown)], "image_data")
        request = await service.prepare(raw)
        whole = (await Answer(endpoint.pools, request)).ids()
        rest = replace(request, rid="rest", cache_salt="elsewhere", output_ids=whole[:5])
        return whole, (await Answer(endpoint.pools, rest)).ids()

    whole, rest = endpoint.run(whole_and_continued())
    assert rest == whole[5:]
    assert len(tower_steps) == 2 * 4


def test_smolvlm_says_what_an_image_shows():
    image = Image.new("RGB", (300, 300), "white")
    ImageDraw.Draw(image).ellipse((50, 50, 250, 250), fill="red")
    content = [
        {"type": "image_url", "image_url": {"url": data_url(image), "detail": "low"}},
        {"type": "text", "text": "What color is the circle? Answer with one word."},
    ]
    with live_endpoint(fetch_model(images.REAL_VISION_MODEL), kv_cache_tokens=256) as endpoint:
        reply = endpoint.client.chat.completions.create(
            model=MODEL_NAME,
            messages=[{"role": "user", "content": content}],
            temperature=0,
            max_tokens=12,
        )
    assert "red" in reply.choices[0].message.content.lower()
    assert reply.choices[0].finish_reason == "stop"
