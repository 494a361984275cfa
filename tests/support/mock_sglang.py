"""A stand-in for SGLang 1.0 that also takes token ids, in the shapes that the real one answers in.

Its model is `toy_token`. Prefill draws the first token, and decode gives it as its own first.
"""

import asyncio
import contextlib
import json
import time

import msgspec
import zmq
from aiohttp import web

from tests.support.mock_engines import MockSglang, toy_token

POOL_TOKENS, CONTEXT_LENGTH, STEP_SECONDS = 65536, 2048, 0.002
_SAMPLING_FIELDS = {
    *("max_new_tokens", "min_new_tokens", "stop_token_ids", "ignore_eos", "sampling_seed"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "json_schema", "regex", "ebnf"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "structural_tag"),
}


class TokenSglang(MockSglang):
    """`role` is its `disaggregation_mode`, and `info` amends its `/server_info`."""

    def __init__(self, loop, role, shared, model, dp_size=1, **info):
        super().__init__(loop, role, shared, dp_size)
        self.info = {"tokenizer_path": str(model), "incremental_streaming_output": True} | info
        self.pause_at = None  # A stream waits before this token, for as long as this is set.
        self.aborts = 0  # This many of the next handoffs fail.
        self.calls = []  # These are the bodies with token ids.
        self._cache = {}  # Its pages have one token, and only rank 0 publishes them.
        self._serial = 0

    def __enter__(self):
        self._socket = zmq.Context.instance().socket(zmq.PUB)
        self._events_port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self._socket.close(0)

    def evict(self):
        self._loop.call_soon_threadsafe(self._evict)

    def describe(self):
        card = {"id": "mock", "root": "mock", "owned_by": self.owner}
        info = super().describe()["/server_info"] | {
            "dp_size": 1,
            "attn_dp_size": self.dp_size,
            "nnodes": self.dp_size,
            "page_size": 1,
            "max_req_input_len": CONTEXT_LENGTH - 6,
            "disable_radix_cache": self.role == "decode",
            "grammar_backend": "xgrammar",
            "kv_events": {"endpoint_host": "*", "endpoint_port_base": self._events_port},
        }
        load = {"max_total_num_tokens": POOL_TOKENS, "num_running_reqs": self.open}
        return {
            "/health": {},
            "/v1/models": {"data": [card | {"max_model_len": CONTEXT_LENGTH}]},
            "/server_info": info | self.info,
            "/v1/loads": {"loads": [load | {"dp_rank": rank} for rank in range(self.dp_size)]},
        }

    async def _handle(self, http):
        return web.Response(status=404) if http.path == "/tokenize" else await super()._handle(http)

    async def hand_off(self, http, body):
        if self.role != "null":
            return await super().hand_off(http, body)
        assert "bootstrap_room" not in body, "this worker has no mode"
        return {"from_worker": body.get("from_client")}

    async def _generate(self, http, body, fault):
        if body.get("sampling_params", body).get("repetition_penalty", 1) > 2:
            error = {"message": "repetition_penalty must be in (0, 2]", "code": 400}
            if body.get("stream"):
                return await _stream(http, _one({"error": error}))
            return web.json_response({"error": {"message": error["message"]}}, status=400)
        if "input_ids" not in body:
            return await super()._generate(http, body, fault)
        self.calls.append(body)
        params, prompt = body["sampling_params"], body["input_ids"]
        assert params.keys() <= _SAMPLING_FIELDS, "an unknown sampling field"
        assert params["top_k"] and params["min_new_tokens"] <= params["max_new_tokens"]

        room = self.shared.setdefault(("kv", body.get("bootstrap_room") or body["rid"]), {})
        if self.role != "decode":
            room["cached"] = self._store(body["cache_salt"], prompt)
        if self.role != "null":
            await super().hand_off(http, body | {"text": str(prompt)})
        async with contextlib.aclosing(self._draw(body, room["cached"])) as events:
            if self.role == "prefill":
                await asyncio.sleep(3 * STEP_SECONDS)  # Decode's first event may come first.
                return web.json_response(await anext(events))
            return await _stream(http, events)

    async def _draw(self, body, cached):
        params, prompt, output = body["sampling_params"], body["input_ids"], []
        meta = {"cached_tokens": cached, "completion_tokens": 0, "finish_reason": None}
        if self.aborts and self.role == "decode":
            self.aborts -= 1
            reason = {"type": "abort", "message": "Decode transfer failed", "status_code": 500}
            yield {"output_ids": [], "meta_info": meta | {"finish_reason": reason}}
            return
        while not meta["finish_reason"]:
            await asyncio.sleep(STEP_SECONDS)
            while len(output) + 1 == self.pause_at:
                await asyncio.sleep(STEP_SECONDS)
            # Its repetition penalty tells the output from the prompt.
            noise = len(output) if params["repetition_penalty"] != 1 else 0
            output.append(toy_token(prompt + output, noise))
            meta["completion_tokens"] = len(output)
            if output[-1] in params.get("stop_token_ids", ()) and not params["ignore_eos"]:
                meta["finish_reason"] = {"type": "stop", "matched": output[-1]}
            elif len(output) == params["max_new_tokens"] or self.role == "prefill":
                meta["finish_reason"] = {"type": "length"}
            shown = output[-1:] if self.info["incremental_streaming_output"] else output
            yield {"output_ids": shown, "meta_info": meta | self._logprobs(body, shown)}

    def _logprobs(self, body, tokens):
        if not body.get("return_logprob"):
            return {}
        start = body["logprob_start_len"]
        read = body["input_ids"][start:] if start >= 0 and self.role != "decode" else []
        top = [[-1.0, 5, None], [None, 6, None]][: body["top_logprobs_num"]]
        scores = {
            "input_token_logprobs": [[-2.0 if i else None, t, None] for i, t in enumerate(read)],
            "output_token_logprobs": [[-3.0, token, None] for token in tokens],
        }
        if top:
            scores["input_top_logprobs"] = [top if place else None for place in range(len(read))]
            scores["output_top_logprobs"] = [top] * len(tokens)
        return scores

    def _store(self, salt, tokens):
        """Caches a prompt, and returns how many of its tokens were cached already."""
        hashes = [None]
        for token in tokens:
            hashes.append(hash((hashes[-1] or salt, token)))
        cached = sum(each in self._cache for each in hashes[1:])
        if new := hashes[cached + 1 :]:
            self._cache |= dict.fromkeys(new)
            event = {"block_hashes": new, "parent_block_hash": hashes[cached], "block_size": 1}
            self._publish("BlockStored", **event, token_ids=tokens[cached:], cache_salt=salt)
        return min(cached, len(tokens) - 1)

    def _evict(self):
        self._publish("BlockRemoved", block_hashes=list(self._cache))
        self._cache.clear()

    def _publish(self, kind, **fields):
        batch = [time.time(), [{"type": kind, "medium": "GPU"} | fields], 0]
        self._socket.send_multipart([b"", self._serial.to_bytes(8), msgspec.msgpack.encode(batch)])
        self._serial += 1


async def _one(event):
    yield event


async def _stream(http, events):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(http)
    with contextlib.suppress(ConnectionError):
        async for event in events:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
    return response
