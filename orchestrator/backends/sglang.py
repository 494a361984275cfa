"""SGLang's handoff: both legs at once, which meet in a room."""

import secrets
from typing import Any

from orchestrator.backends.proxy.fan_out import GENERATE, batch_size
from orchestrator.backends.proxy.handoff import Handoff, scores_echo, unstreamed
from orchestrator.backends.proxy.shapes import abort_reason, numbered
from orchestrator.backends.proxy.upstream import Json, Refused, together
from orchestrator.router.attempts import mint_room
from wire_protocol.rooms import DEFAULT_BOOTSTRAP_PORT

_PROMPT_SCORES = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")
_RANDOM = secrets.SystemRandom()


async def hand_off(handoff: Handoff) -> None:
    upstream, prefill, decode = handoff.upstream, handoff.prefill, handoff.decode
    body = handoff.body | _rendezvous(handoff)
    scores = _PromptScores(handoff)

    async def run_prefill() -> Any:
        leg = unstreamed(body) | {"routed_dp_rank": prefill.dp_rank}
        answer = await upstream.fetch(prefill.worker, leg)
        if reason := abort_reason(answer):
            raise Refused(prefill.worker, {"error": reason}, reason.get("status_code"))
        handoff.on_prefilled(answer)
        return answer

    async def receive(answer: Any) -> None:
        reason = abort_reason(answer)
        if reason and reason.get("status_code"):
            raise Refused(decode.worker, {"error": reason}, reason["status_code"])
        if scores.wanted and not reason:
            scores.merge(await prefilling, answer)
        await handoff.receive(answer)

    async with together() as legs:
        prefilling = legs.create_task(run_prefill())
        await upstream.relay(decode.worker, body | {"routed_dp_rank": decode.dp_rank}, receive)
        prefilling.cancel()


def _rendezvous(handoff: Handoff) -> Json:
    """A worker may find the prefill rank by the field or by the room, so both name it."""
    rank, route = handoff.prefill, handoff.route
    assert rank.worker.found
    host = rank.worker.listed.host
    port = rank.worker.found.server_info.disaggregation_bootstrap_port or DEFAULT_BOOTSTRAP_PORT
    size = batch_size(handoff.upstream.path, handoff.body)
    rooms = [mint_room(_RANDOM, len(rank.worker.ranks), rank.dp_rank) for _ in range(size or 1)]
    route.bootstrap_host, route.bootstrap_port, route.bootstrap_room = host, port, str(rooms[0])
    return {
        "bootstrap_host": [host] * size if size else host,
        "bootstrap_port": [port] * size if size else port,
        "bootstrap_room": rooms if size else rooms[0],
        "disagg_prefill_dp_rank": rank.dp_rank,
    }


class _PromptScores:
    """Only the prefill worker has the prompt's logprobs."""

    def __init__(self, handoff: Handoff) -> None:
        body, found = handoff.body, handoff.decode.worker.found
        assert found
        self._is_native = handoff.upstream.path == GENERATE
        self.wanted = bool(body.get("return_logprob") if self._is_native else scores_echo(body))
        self._is_cumulative = self._is_native and not found.server_info.incremental_streaming_output
        self._generated = 0 if body.get("max_tokens") == 0 else 1  # by the prefill worker
        self._sent: set[int] = set()

    def merge(self, prefilled: Any, answer: Any) -> None:
        sources = dict(numbered(prefilled))
        for index, result in numbered(answer):
            if index in sources and (self._is_cumulative or index not in self._sent):
                self._sent.add(index)
                holder = "meta_info" if self._is_native else "logprobs"
                target = result[holder] = result.get(holder) or {}
                for key, scores in self._of_prompt(sources[index].get(holder) or {}).items():
                    target[key] = scores + (target.get(key) or [])

    def _of_prompt(self, source: Json) -> dict[str, list[Any]]:
        lists = {key: value for key, value in source.items() if isinstance(value, list)}
        if self._is_native:
            return {key: lists[key] for key in _PROMPT_SCORES if key in lists}
        return {key: value[: len(value) - self._generated] for key, value in lists.items()}
