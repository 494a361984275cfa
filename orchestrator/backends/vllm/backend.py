"""The vLLM backend. Prefill answers first, and says where decode can pull the KV from."""

import functools
import logging
import secrets

from orchestrator.api.core.fields import Fields
from orchestrator.backends.proxy.backend import HttpBackend
from orchestrator.backends.proxy.handoff import HttpHandoff, prefixed, scores_echo, unstreamed
from orchestrator.backends.proxy.shapes import results
from orchestrator.backends.proxy.upstream import Json
from orchestrator.observability import request_ids

log = logging.getLogger(__name__)

_HOLD_FOR_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


class VllmBackend(HttpBackend):
    name, owners = "vLLM", ("vllm",)
    reports_dp_size = hands_off_batches = False

    async def hand_off(self, handoff: HttpHandoff) -> None:
        body, name = handoff.body, f"{request_ids.log_name()}-{secrets.token_hex(4)}"
        upstream = handoff.upstream.with_headers({request_ids.HEADER: name})
        to_prefill, to_decode = (upstream.with_headers(_pin(rank)) for rank in handoff.dp_ranks)
        if handoff.prefill is not handoff.decode:
            answer = await to_prefill.fetch(handoff.prefill, _prefill_leg(body))
            handoff.on_prefilled(answer)
            if params := answer.get("kv_transfer_params"):
                body = body | {"kv_transfer_params": params}  # Its keys change between versions.
            elif all(result.get("finish_reason") == "length" for result in results(answer)):
                _warn_once(handoff.prefill.listed.url)
        await to_decode.relay(handoff.decode, body, handoff.receive)

    def tenant_fields(self, body: Fields, tenant: str) -> Json:
        fields = {"cache_salt": prefixed(tenant, body.take("cache_salt", str | list[str]))}
        if request_id := body.take("request_id", str):
            fields["request_id"] = prefixed(tenant, request_id)
        return fields

    def runs_whole(self, body: Json) -> bool:
        """A worker scores only a prompt that it prefilled. Beams and embeddings cannot be split."""
        is_scored = scores_echo(body) or body.get("prompt_logprobs") is not None
        return is_scored or bool(body.get("use_beam_search") or body.get("prompt_embeds"))


def _prefill_leg(body: Json) -> Json:
    leg = unstreamed(body) | {"max_tokens": 1, "kv_transfer_params": _HOLD_FOR_DECODE}
    leg.pop("min_tokens", None)
    if "max_completion_tokens" in leg:
        leg["max_completion_tokens"] = 1
    return leg


def _pin(rank: int | None) -> dict[str, str]:
    return {} if rank is None else {"X-Data-Parallel-Rank": str(rank)}


@functools.cache
def _warn_once(url: str) -> None:
    log.warning("%s offers no KV, so each prompt is read twice. Check --kv-transfer-config", url)
