"""The gRPC server beside a test's HTTP one, and Daisi's real client pointed at it."""

import contextlib
import os

import grpc
from daisi import DaisiClient

from orchestrator.api.daisi.protocol import SCHEMA
from orchestrator.api.grpc_app import serve_grpc
from tests.support.loops import background_loop, blocking
from wire_protocol.config.settings import ServeSettings
from wire_protocol.request import Address

# Google's clients must look for no credentials, and gRPC must use no proxy.
os.environ |= {
    "NO_GCE_CHECK": "true",
    "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
    "no_grpc_proxy": "127.0.0.1",
}


def grpc_server(service, **options):
    settings = ServeSettings(model="any", grpc_port=0, **options)
    return serve_grpc(service, settings, Address("127.0.0.1", 0))


@contextlib.contextmanager
def scripted_grpc(service, **settings):
    """Yields the port of a server on a loop of its own."""
    with background_loop() as loop, blocking(grpc_server(service, **settings), loop) as port:
        yield port


def daisi_client(port, key="k"):
    return DaisiClient(client_key=key, orc_address="127.0.0.1", orc_port=port, use_ssl=False)


class Chat:
    """One inference, through the Python client."""

    def __init__(self, client, **options):
        self.client = client
        session_id, _, _ = client.session.create()
        _, inference_id = client.inference.create(session_id=session_id, **options)
        self.ids = {"session_id": session_id, "inference_id": inference_id}

    def send(self, text="Hi", **fields):
        return list(self.client.inference.send(text, **self.ids, **fields))

    def say(self, text="Hi", **fields):
        return "".join(message.Content for message in self.send(text, **fields))

    def stats(self):
        return self.client.inference.stats(**self.ids)

    def send_current(self, channel, extra=b"", **fields):
        """As the .NET client would, with the newer fields and no network name."""
        ids = {"SessionId": self.ids["session_id"], "InferenceId": self.ids["inference_id"]}
        request = SCHEMA.message("SendInferenceRequest")(**ids, **{"Text": "Hi"} | fields)
        call = channel.unary_stream(
            "/daisi.protos.v1.InferencesProto/Send",
            response_deserializer=SCHEMA.message("SendInferenceResponse").FromString,
        )
        return call(request.SerializeToString() + extra, timeout=60)


def channel_to(port):
    return grpc.insecure_channel(f"127.0.0.1:{port}")
