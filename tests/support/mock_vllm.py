"""A stand-in for vLLM 0.32 that also takes token ids, in the shapes that the real one answers in.

Its model is `toy_token`. It keeps a prefix cache with KV events, and holds offered KV until a
decode worker has pulled it or has refused the request.
"""

import asyncio
import contextlib
import json
import random
import secrets
import threading
import time

import msgspec
import zmq
from aiohttp import web

from tests.support.mock_engines import KEY, MockVllm, toy_token

BLOCK_TOKENS, BLOCKS, CONTEXT_LENGTH = 16, 4096, 2048
STEP_SECONDS, PROMPT_TOKEN_SECONDS = 0.002, 1e-4
_CHAT_PROMPT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


class TokenVllm(MockVllm):
    def __init__(self, loop, role, shared, model, tokenizer, dp_size=1):
        super().__init__(loop, role, shared)
        self.dp_size = dp_size
        self.has_connector = True
        self.is_recurrent = False  # Such a model's prefill stops one token short.
        self.noise = 0  # Workers with different noise draw different tokens from equal sequences.
        self.chat_prompt = _CHAT_PROMPT
        self.pause_at = None  # A stream waits before this token, for as long as this is set.
        self.calls = []  # Each is a body with token ids, and its DP rank.
        self._model, self._tokenizer = model, tokenizer
        self._cache = [{} for _ in range(dp_size)]
        self._pulled = 0
        self._serials = [0] * dp_size
        self._publishing = threading.Lock()

    def __enter__(self):
        self._sockets = [zmq.Context.instance().socket(zmq.PUB) for _ in range(self.dp_size)]
        self._ports = [each.bind_to_random_port("tcp://127.0.0.1") for each in self._sockets]
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        for each in self._sockets:
            each.close(0)

    @property
    def held(self):
        return self.shared.setdefault("held", {})

    def evict(self):
        for rank, cache in enumerate(self._cache):
            hashes = list(reversed(cache))
            cache.clear()
            self._publish(rank, type="BlockRemoved", block_hashes=hashes)

    def describe(self):
        card = {"id": "mock", "owned_by": self.owner, "root": str(self._model)}
        cards = [card | {"max_model_len": CONTEXT_LENGTH}, card | {"id": "lora", "parent": "mock"}]
        sources = {rank: {"endpoint": f"tcp://*:{port}"} for rank, port in enumerate(self._ports)}
        return {"/health": {}, "/v1/models": {"data": cards}, "/kv_event_sources": sources}

    async def _handle(self, http):
        if http.headers.get("Authorization") != f"Bearer {KEY}":
            return web.Response(status=401)
        if http.path == "/metrics":
            return web.Response(text="".join(map(self._metrics, range(self.dp_size))))
        if http.path == "/reset_prefix_cache":
            return web.Response(status=404)
        if http.path == "/tokenize":
            body = await http.json()
            text = body.get("prompt") or self.chat_prompt.format(body["messages"][0]["content"])
            return web.json_response({"tokens": self._tokenizer.encode(text).ids})
        return await super()._handle(http)

    def _metrics(self, rank):
        engine = f'engine="{rank}",model_name="mock"'
        config = f'block_size="{BLOCK_TOKENS}",enable_prefix_caching="True",engine="{rank}"'
        return (
            "# TYPE vllm:num_requests_running gauge\n"
            f"vllm:num_requests_running{{{engine}}} {self.open}.0\n"
            f"vllm:num_requests_waiting{{{engine}}} 0.0\n"
            f'vllm:num_requests_waiting_by_reason{{{engine},reason="capacity"}} 0.0\n'
            f"vllm:kv_cache_usage_perc{{{engine}}} {self.open / 100}\n"
            f'vllm:prompt_tokens_by_source_total{{{engine},source="external_kv_transfer"}} '
            f"{self._pulled}.0\n"
            f'vllm:cache_config_info{{{config},num_gpu_blocks="{BLOCKS}"}} 1.0\n'
        )

    async def _generate(self, http, body, fault):
        params = (body.get("kv_transfer_params") or {}) if self.has_connector else {}
        if body.get("max_tokens", 1) > CONTEXT_LENGTH or body.get("temperature", 1) > 2:
            self.held.pop(params.get("remote_request_id"), None)
            field = "temperature" if body.get("temperature", 1) > 2 else "max_tokens"
            error = {"message": f"{field} is too large", "param": field, "code": 400}
            return web.json_response({"error": error}, status=400)
        prompt = body.get("prompt") or json.dumps(body["messages"])
        prompt = self._tokenizer.encode(prompt).ids if isinstance(prompt, str) else prompt
        rank = int(http.headers.get("X-Data-Parallel-Rank", 0))
        assert 0 <= rank < self.dp_size and body.get("n", 1) == 1, (
            "no such rank, or several samples"
        )
        assert body.get("min_tokens", 0) <= body.get("max_tokens", 16), "min_tokens is too large"
        salt = body.get("cache_salt")
        assert salt is None or (0 < len(salt) <= 128 and not {*"@/\\"} & {*salt}), "a bad salt"
        if body.get("return_token_ids"):
            self.calls.append((body, rank))

        cached = self._store(rank, salt, prompt)
        if params.get("do_remote_prefill"):
            assert self.held.pop(params["remote_request_id"]) == prompt, "not what was offered"
            self._pulled += len(prompt)
        else:
            await asyncio.sleep(PROMPT_TOKEN_SECONDS * (len(prompt) - cached))
        usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": {"cached_tokens": cached}}
        offers = bool(params.get("do_remote_decode"))
        read = prompt[:-1] if offers and self.is_recurrent else prompt
        async with contextlib.aclosing(self._draw(body, read, rank, offers)) as choices:
            if body.get("stream"):
                return await _stream(http, choices, usage)
            drawn = [choice async for choice in choices]
        whole = drawn[-1] | {"token_ids": [each["token_ids"][0] for each in drawn]}
        answer = {"choices": [whole], "usage": usage, "from_worker": body.get("from_client")}
        if offers:
            self.held[name := secrets.token_hex(8)] = prompt
            offer = {"do_remote_prefill": True, "remote_request_id": name}
            answer["kv_transfer_params"] = offer | {"remote_num_tokens": len(read)}
        return web.json_response(answer)

    async def _draw(self, body, prompt, rank, offers):
        sequence, rng = list(prompt), random.Random(body.get("seed"))
        for count in range(1, body.get("max_tokens", 16) + 1):
            await asyncio.sleep(STEP_SECONDS)
            while count == self.pause_at and not offers:
                await asyncio.sleep(STEP_SECONDS)
            noise = rng.getrandbits(32) if body.get("temperature", 1) else 0
            # A penalty or a grammar tells the output from the prompt.
            is_stateful = body.get("presence_penalty") or body.get("structured_outputs")
            token = toy_token(sequence, noise + self.noise + (count if is_stateful else 0))
            self._store(rank, body.get("cache_salt"), sequence)
            sequence.append(token)
            reason = "length" if count == body.get("max_tokens", 16) else None
            if token in body.get("stop_token_ids", ()) and count > body.get("min_tokens", 0):
                reason = "stop"
            choice = {"index": 0, "text": "", "token_ids": [token], "finish_reason": reason}
            if body.get("logprobs") is not None:
                top = {f"token_id:{token}": -3.0, "token_id:5": -1.0, "token_id:6": -2.0}
                choice["logprobs"] = {"token_logprobs": [-3.0], "top_logprobs": [top]}
            yield choice
            if reason:
                return

    def _store(self, rank, salt, tokens):
        """Caches the full blocks, and returns how many tokens were cached already."""
        cache, parent, cached = self._cache[rank], None, 0
        for start in range(0, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            block = tokens[start : start + BLOCK_TOKENS]
            if (key := hash((parent or salt or 0, *block)) % 2**64) in cache:
                cached += BLOCK_TOKENS
            else:
                cache[key] = None
                self._publish(
                    rank,
                    type="BlockStored",
                    block_hashes=[key],
                    parent_block_hash=parent,
                    token_ids=block,
                    block_size=BLOCK_TOKENS,
                    extra_keys=[[salt] if salt and not parent else None],
                    kv_cache_spec_kind="full_attention",
                )
            parent = key
        return cached

    def _publish(self, rank, **event):
        payload = msgspec.msgpack.encode(
            [time.time(), [event | {"medium": "GPU", "group_idx": 0}], 0]
        )
        with self._publishing:
            self._sockets[rank].send_multipart([b"", self._serials[rank].to_bytes(8), payload])
            self._serials[rank] += 1


async def _stream(http, choices, usage):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(http)
    with contextlib.suppress(ConnectionError):
        async for choice in choices:
            await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        last = json.dumps({"choices": [], "usage": usage})
        await response.write_eof(f"data: {last}\n\ndata: [DONE]\n\n".encode())
    return response
