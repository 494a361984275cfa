"""Daisi's three services: keys, sessions and inferences."""

import asyncio
import secrets
import time
from typing import Any

from orchestrator.api.core.expiring import ExpiringStore
from orchestrator.api.core.service import Service
from orchestrator.api.daisi.protocol import REVISIONS, SCHEMA, Revision
from orchestrator.api.daisi.reply import DaisiReply, int32
from orchestrator.api.daisi.request import SPELLING, measure, read_think_level, read_turn
from orchestrator.api.daisi.state import Inference, Session
from orchestrator.api.daisi.tools import Toolbox
from orchestrator.api.errors import invalid, spelled_as
from orchestrator.api.grpc.methods import Context, Handler, Method, method
from orchestrator.api.grpc.schema import check_message
from orchestrator.api.http.access import Access
from wire_protocol.config import limits
from wire_protocol.config.settings import RouterOptions
from wire_protocol.errors import RequestError

# This call's key comes in its message, not in a header.
KEY_EXCHANGE = "/daisi.protos.v1.AuthProto/CreateClientKey"

_KEY_SECONDS = 365 * 86_400
_HOST = {"Id": "twinpool", "Name": "Twinpool", "Status": "Online"}


class Daisi:
    """The handlers of Daisi's calls. Each unary one returns the fields of its reply."""

    def __init__(self, service: Service, settings: RouterOptions, access: Access) -> None:
        self._service = service
        self._access = access
        self._forced_revision = REVISIONS.get(settings.daisi_revision)
        self._toolbox = Toolbox(settings.daisi_tools)
        idle = limits.DAISI_IDLE_SECONDS
        self._sessions = ExpiringStore[Session]("sessions", limits.MAX_DAISI_SESSIONS, idle)
        self._inferences = ExpiringStore[Inference]("inferences", limits.MAX_DAISI_INFERENCES, idle)

    def methods(self) -> dict[str, Method]:
        handlers: dict[str, Handler] = {
            "AuthProto.CreateClientKey": self._create_client_key,
            "SessionsProto.Create": self._create_session,
            "SessionsProto.Claim": self._claim_session,
            "SessionsProto.Connect": self._connect,
            "SessionsProto.Close": self._close_session,
            "InferencesProto.Create": self._create_inference,
            "InferencesProto.Send": self._send,
            "InferencesProto.Stats": self._stats,
            "InferencesProto.Close": self._close_inference,
        }
        return {
            f"/{service.full_name}/{rpc.name}": _method(rpc, handlers[f"{name}.{rpc.name}"])
            for name, service in SCHEMA.file.services_by_name.items()
            for rpc in service.methods
        }

    async def _create_client_key(self, request: Any, _: Context) -> dict[str, Any]:
        """Returns the API key itself, since the server's keys serve as client keys."""
        if self._access.api_keys and not self._access.tenant_of([request.SecretKey]):
            raise RequestError("SecretKey must be the API key.", "SecretKey", 401)
        return {
            "ClientKey": request.SecretKey if self._access.api_keys else secrets.token_hex(16),
            "KeyExpiration": {"seconds": int(time.time()) + _KEY_SECONDS},
            "OwnerId": request.OwnerId,
        }

    async def _create_session(self, request: Any, _: Context) -> dict[str, Any]:
        self._check_model(request.ModelName)
        session = Session()
        self._sessions.add(session.id, session)
        return {"Id": session.id, "Success": True, "Host": _HOST}

    async def _claim_session(self, request: Any, _: Context) -> dict[str, Any]:
        if not self._sessions.get(request.Id):
            return {"Success": False}
        return {"Success": True, "ModelName": {"value": self._service.model_name}}

    async def _connect(self, request: Any, _: Context) -> dict[str, Any]:
        session = self._session(request)
        before, session.connected = session.connected, True
        ready = self._service.pools.ready
        return {"Id": session.id, "HasCapacity": ready, "AlreadyConnected": before}

    async def _close_session(self, request: Any, _: Context) -> dict[str, Any]:
        session = self._sessions.pop(request.Id)
        for inference in [each for each in self._inferences.values() if each.session is session]:
            self._discard(inference)
        return {"Success": session is not None}

    async def _create_inference(self, request: Any, context: Context) -> dict[str, Any]:
        self._check_model(request.ModelName)
        if request.SecureTools:
            raise invalid("SecureTools", "is not supported by this server")
        level = read_think_level(request.ThinkLevel, self._revision(context))
        groups = set(request.ToolGroups)
        tools = self._toolbox.of_groups("ToolGroups", sorted(groups)) if groups else []
        await measure(self._service, request.InitializationPrompt, "InitializationPrompt")
        # With no system message at all, many templates put in one that names the model.
        system = request.InitializationPrompt or ("" if request.SkipIdentityPreamble else None)
        inference = Inference(self._session(request), system, level, tools)
        self._inferences.add(inference.id, inference)
        return {"SessionId": request.SessionId, "InferenceId": inference.id}

    async def _send(self, request: Any, context: Context) -> None:
        inference = self._inference(request)
        if inference.sending:
            raise RequestError("This inference is still answering an earlier Send.", status=409)
        # The answer has its own task, so that a Close can cancel it wherever it is waiting.
        inference.sending = asyncio.create_task(self._answer(request, inference, context))
        try:
            await inference.sending
        except asyncio.CancelledError:
            if (call := asyncio.current_task()) and call.cancelling():
                raise
            raise RequestError("The inference was closed.", status=409) from None
        finally:
            inference.sending = None
            self._inferences.get(inference.id)  # Idleness counts from the end of a long reply.
            self._sessions.get(inference.session.id)

    async def _answer(self, request: Any, inference: Inference, context: Context) -> None:
        revision, service = self._revision(context), self._service
        turn = await read_turn(request, inference, revision, service, self._toolbox)
        with spelled_as(SPELLING):
            await DaisiReply(service, inference, turn, revision, request.OutputFormat).run(context)

    async def _stats(self, request: Any, _: Context) -> dict[str, Any]:
        inference = self._inference(request)
        reply = {"SessionId": request.SessionId, "InferenceId": inference.id, "Success": True}
        for span, usage in (("LastMessage", inference.last), ("Session", inference.session.usage)):
            reply[f"{span}TokenCount"] = int32(usage.tokens)
            reply[f"{span}ToolCount"] = int32(usage.calls)
            reply[f"{span}ComputeTimeMs"] = int32(usage.seconds * 1000)
        return reply

    async def _close_inference(self, request: Any, _: Context) -> dict[str, Any]:
        if inference := self._find_inference(request):
            self._discard(inference)
        ids = {"SessionId": request.SessionId, "InferenceId": request.InferenceId}
        return ids | {"Success": inference is not None}

    def _discard(self, inference: Inference) -> None:
        self._inferences.pop(inference.id)
        if inference.sending:
            inference.sending.cancel()

    def _session(self, request: Any) -> Session:
        if session := self._sessions.get(request.SessionId):
            return session
        raise RequestError("SessionId is unknown, closed or expired.", "SessionId", 404)

    def _find_inference(self, request: Any) -> Inference | None:
        session, inference = self._session(request), self._inferences.get(request.InferenceId)
        return inference if inference and inference.session is session else None

    def _inference(self, request: Any) -> Inference:
        if inference := self._find_inference(request):
            return inference
        raise RequestError("InferenceId is unknown, closed or expired.", "InferenceId", 404)

    def _check_model(self, name: str) -> None:
        with spelled_as({"model": "ModelName"}):
            self._service.check_model(name or None)

    def _revision(self, context: Context) -> Revision:
        """Only the Python client, which has the original enums, names its network."""
        headers = (name for name, _ in context.invocation_metadata() or ())
        inferred = "original" if "x-daisi-network-name" in headers else "current"
        return self._forced_revision or REVISIONS[inferred]


def _method(rpc: Any, handler: Handler) -> Method:
    reply_type = SCHEMA.message(rpc.output_type.name)

    async def answer(request: Any, context: Context) -> Any:
        check_message(request)
        fields = await handler(request, context)
        return None if rpc.server_streaming else reply_type(**fields)

    return method(answer, SCHEMA.message(rpc.input_type.name), rpc.server_streaming)
