"""Stand-ins for SGLang and vLLM workers, which answer 400 to whatever breaks their protocols.

A request's `mock` field, such as `{"prefill": "refuse"}`, makes one leg misbehave.
"""

import asyncio
import itertools
import json
import time

from aiohttp import web

from tests.support.loops import run_threadsafe

KEY = "the workers' key"
BOOTSTRAP_PORT = 9123  # only ever named, never dialled


class MockWorker:
    owner = None

    def __init__(self, loop, role, shared):
        self.role = role
        self.shared = shared  # what stands in for the path that KV takes
        self.bodies = []
        self.open = 0
        self.cancelled = 0
        self.port = 0
        self._loop = loop

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        run_threadsafe(self._loop, self._start())

    def stop(self):
        run_threadsafe(self._loop, self._runner.cleanup())

    def describe(self):
        models = {"data": [{"id": "mock", "owned_by": self.owner}]}
        return {"/health": {}, "/v1/models": models}

    async def _start(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def _handle(self, http):
        if http.headers.get("Authorization") != f"Bearer {KEY}":
            return web.Response(status=401)
        if http.method == "GET":
            found = self.describe().get(http.path)
            return web.Response(status=404) if found is None else web.json_response(found)
        body = await http.json()
        if not http.headers.get("X-Request-Id", "").startswith("probe-"):
            self.bodies.append(body)
        if http.path in ("/flush_cache", "/abort_request"):
            return web.Response(text="Done")
        self.open += 1
        try:
            return await self._generate(http, body, body.get("mock", {}).get(self.role))
        except AssertionError as broken:
            return web.json_response({"error": {"message": f"protocol: {broken}"}}, status=400)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.open -= 1

    async def _generate(self, http, body, fault):
        if fault in ("refuse", "abort"):
            await self._other_leg_is_waiting()
            if fault == "refuse":
                return web.json_response({"error": {"message": "no"}, "extra": 1}, status=422)
            reason = {"type": "abort", "message": "KV transfer failed", "status_code": 500}
            return await _send(http, body, [{"meta_info": {"finish_reason": reason}}])
        if fault == "hang":
            await asyncio.Event().wait()
        assert _params(body).get("n", 1) == 1, "a handoff serves one sample"
        extra = await self.hand_off(http, body)
        build = self._native if http.path == "/generate" else self._openai
        return await _send(http, body, [each | extra for each in build(body)], fault)

    async def _other_leg_is_waiting(self):
        pass

    def _tokens(self, body):
        params = _params(body)
        seed = params.get("seed", params.get("sampling_seed", 0))
        return [seed * 100 + position for position in range(1 if self.role == "prefill" else 3)]

    def _native(self, body):
        prompts, tokens = _prompts(body), self._tokens(body)
        steps = range(1, len(tokens) + 1) if body.get("stream") else [len(tokens)]
        for count, (index, prompt) in itertools.product(steps, enumerate(prompts)):
            meta = {"prompt_tokens": len(prompt), "completion_tokens": count}
            meta["finish_reason"] = {"type": "length"} if count == len(tokens) else None
            if body.get("return_logprob"):
                scores = [[-1.0, 7, None]] * len(prompt) if self.role == "prefill" else []
                meta |= {"input_token_logprobs": scores, "input_top_logprobs": scores}
            is_numbered = _is_batch(body) and body.get("stream")
            result = {"text": prompt, "output_ids": tokens[:count], "meta_info": meta}
            yield result | ({"index": index} if is_numbered else {})

    def _openai(self, body):
        prompts, tokens = _prompts(body), self._tokens(body)
        usage = {"prompt_tokens": sum(map(len, prompts)), "completion_tokens": 3 * len(prompts)}

        def choice(index, some, is_last):
            scores = [-2.0] * len(some)
            if body.get("echo") and self.role == "prefill":
                scores = [-1.0] * len(prompts[index]) + scores
            text = "".join(f"{prompts[index]}{token} " for token in some)
            ending = {"finish_reason": "length" if is_last else None}
            return {"index": index, "text": text, "logprobs": {"token_logprobs": scores}} | ending

        name = {"id": f"cmpl-{time.monotonic_ns()}"}
        indices = range(len(prompts))
        if not body.get("stream"):
            yield name | {"choices": [choice(i, tokens, True) for i in indices], "usage": usage}
            return
        for token, index in itertools.product(tokens, indices):
            yield name | {"choices": [choice(index, [token], token == tokens[-1])]}
        if body.get("stream_options", {}).get("include_usage"):
            yield name | {"choices": [], "usage": usage}


class MockSglang(MockWorker):
    owner = "sglang"

    def __init__(self, loop, role, shared, dp_size=1):
        super().__init__(loop, role, shared)
        self.dp_size = dp_size
        shared.setdefault("workers", []).append(self)

    def describe(self):
        info = {"dp_size": self.dp_size, "disaggregation_mode": self.role}
        info["disaggregation_bootstrap_port"] = BOOTSTRAP_PORT
        return super().describe() | {"/server_info": info}

    async def _other_leg_is_waiting(self):
        while not any(each.open for each in self.shared["workers"] if each.role != self.role):
            await asyncio.sleep(0.01)

    async def hand_off(self, http, body):
        assert "X-Data-Parallel-Rank" not in http.headers, "the header would beat the body"
        assert 0 <= body["routed_dp_rank"] < self.dp_size, "no such rank"
        fields = [body[f"bootstrap_{name}"] for name in ("host", "port", "room")]
        rendezvouss = list(zip(*fields, strict=True)) if _is_batch(body) else [fields]
        for (host, port, room), prompt in zip(rendezvouss, _prompts(body), strict=True):
            assert (host, port) == ("127.0.0.1", BOOTSTRAP_PORT), "not the prefill worker's"
            assert isinstance(room, int) and 0 < room < 2**63, "a bad room"
            rank = body["disagg_prefill_dp_rank"]
            if self.role == "prefill":
                assert body["routed_dp_rank"] == rank == room % self.dp_size, "the ranks disagree"
            legs = self.shared.setdefault(room, {})
            assert self.role not in legs, "a room was reused"
            legs[self.role] = prompt, rank
            while len(legs) < 2:  # so the legs must be sent at once
                await asyncio.sleep(0.005)
            assert legs["prefill"] == legs["decode"], "the legs differ"
        return {"from_worker": body.get("from_client")}


class MockVllm(MockWorker):
    owner = "vllm"

    async def _generate(self, http, body, fault):
        if body.get("max_tokens", 0) >= 2**31 - 1:  # This frees the KV that the body names.
            return web.json_response({"error": {"message": "too long"}}, status=400)
        return await super()._generate(http, body, fault)

    async def hand_off(self, http, body):
        assert http.path != "/generate" and not _is_batch(body), "one prompt, in OpenAI's shape"
        params, name = body.get("kv_transfer_params"), http.headers["X-Request-Id"]
        if self.role == "decode" or params is None:
            assert params is None or params == self.shared.pop(name, None), "not what was offered"
            return {"from_worker": body.get("from_client"), "pulled": params is not None}
        assert params["do_remote_decode"] and not params["do_remote_prefill"], "nothing is held"
        assert params["remote_host"] is None, "the client chose a host"
        assert body["max_tokens"] == body.get("max_completion_tokens", 1) == 1, "too long"
        assert not body["stream"] and "stream_options" not in body, "streamed"
        assert body.get("min_tokens", 0) <= 1, "min_tokens is too large"
        assert name not in self.shared, "an id was reused"
        self.shared[name] = {"do_remote_prefill": True, "remote_block_ids": [[1]], "newer": 2**63}
        return {"kv_transfer_params": self.shared[name]}


def _params(body):
    return body.get("sampling_params", body)


def _given(body):
    return body.get("text") or body.get("prompt") or body["messages"][0]["content"]


def _is_batch(body):
    return isinstance(_given(body), list)


def _prompts(body):
    return _given(body) if _is_batch(body) else [_given(body)]


async def _send(http, body, answers, fault=None):
    if not body.get("stream"):
        is_list = http.path == "/generate" and _is_batch(body)
        return web.json_response(answers if is_list else answers[0])
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(http)
    for answer in answers:
        data = f"data: {json.dumps(answer)}\n\n".encode()
        for piece in (data[:20], data[20:]):  # events need not arrive whole
            await response.write(piece)
            await asyncio.sleep(0.001)
        if fault == "stall":
            await asyncio.Event().wait()
        if fault == "cut":
            return response
    await response.write_eof(b"data: [DONE]\n\n")
    return response


def toy_token(sequence, noise=0):
    """The token that follows `sequence` in the mocks' model, which is never a special one."""
    return 40 + hash((*sequence, noise)) % 50
