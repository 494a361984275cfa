"""Turns a dialect's coroutines into gRPC methods, and its errors into statuses."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from orchestrator import tenants
from orchestrator.api.core.statuses import status_name
from wire_protocol.errors import RequestError

logger = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Method: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
# A handler returns its reply, or writes a stream of them to the context.
Handler: TypeAlias = Callable[[Any, Context], Awaitable[Any]]


def method(handler: Handler, request_type: Any, streams: bool = False) -> Method:
    async def answer(raw: bytes, context: Context) -> Any:
        try:
            return await handler(_parse(raw, request_type), context)
        except RequestError as error:
            await _abort(context, error)
        except grpc.aio.BaseError:
            pass  # The client left during a write.
        except Exception:
            logger.exception("A call failed")
            await _abort(context, RequestError("The server failed. See its log.", status=500))

    return _build(answer, streams)


def for_tenant(inner: Method, tenant: tenants.Tenant) -> Method:
    """Wraps a method, so that it sets the current tenant in the task that answers."""
    handler: Any = inner.unary_stream or inner.unary_unary

    async def answer(raw: bytes, context: Context) -> Any:
        tenants.begin(tenant)
        return await handler(raw, context)

    return _build(answer, inner.response_streaming)


def _build(answer: Handler, streams: bool) -> Method:
    build = grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
    return build(answer, response_serializer=lambda reply: reply.SerializeToString())


def refusal(error: RequestError) -> Method:
    """Returns a method that fails each call before its message is read."""

    async def answer(_: object, context: Context) -> None:
        await _abort(context, error)

    return grpc.stream_stream_rpc_method_handler(answer)


def _parse(raw: bytes, request_type: Any) -> Any:
    try:
        return request_type.FromString(raw)
    except DecodeError:
        raise RequestError(f"This is not a valid {request_type.__name__}.") from None


async def _abort(context: Context, error: RequestError) -> None:
    # The message travels in a header, and clients drop a long one.
    await context.abort(grpc.StatusCode[status_name(error)], error.message[:600])
