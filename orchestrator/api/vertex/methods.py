"""ComputeTokens and CountTokens as gRPC methods."""

import asyncio
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from orchestrator.api.core.fields import Fields
from orchestrator.api.core.service import Service
from orchestrator.api.grpc.methods import Context, Method, method
from orchestrator.api.grpc.schema import ProtoSchema, check_message
from orchestrator.api.vertex.request import Passage, read_passages
from orchestrator.api.vertex.tokens import count_tokens, slices, tokenized
from wire_protocol.errors import RequestError

SCHEMA = ProtoSchema(Path(__file__).with_name("vertex.proto"))

_ROOT = "/google.cloud.aiplatform"


def vertex_methods(service: Service) -> dict[str, Method]:
    tokenizer = service.tokenizer

    async def compute(request: Any, _: Context) -> Any:
        passages = await asyncio.to_thread(_read, request, service, counting=False)
        reply = SCHEMA.message("ComputeTokensResponse")()
        async for passage, ids in tokenized(tokenizer, passages):
            info = reply.tokens_info.add(role=passage.role)
            async for some in slices(ids):
                info.tokens.extend(map(tokenizer.token_bytes, some))
                info.token_ids.extend(some)
        return reply

    async def count(request: Any, _: Context) -> Any:
        passages = await asyncio.to_thread(_read, request, service, counting=True)
        reply = SCHEMA.message("CountTokensResponse")()
        return json_format.ParseDict(await count_tokens(tokenizer, passages), reply)

    computes = method(compute, SCHEMA.message("ComputeTokensRequest"))
    counts = method(count, SCHEMA.message("CountTokensRequest"))
    return {
        f"{_ROOT}.v1.LlmUtilityService/ComputeTokens": computes,
        f"{_ROOT}.v1.LlmUtilityService/CountTokens": counts,
        f"{_ROOT}.v1beta1.LlmUtilityService/ComputeTokens": computes,
        f"{_ROOT}.v1beta1.PredictionService/CountTokens": counts,
    }


def _read(request: Any, service: Service, counting: bool) -> list[Passage]:
    check_message(request, lenient=("GenerationConfig",))
    try:
        body = json_format.MessageToDict(request)
    except (ValueError, json_format.Error):
        raise RequestError("The request has a number that is not finite.") from None
    return read_passages(Fields(body), service, counting)
