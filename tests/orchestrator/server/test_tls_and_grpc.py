"""The options that open and guard the two ports."""

import re
import shlex
import socket
import ssl
import urllib.request

import grpc
import pytest
import trustme

from orchestrator.api.http.listener import listen
from tests.support.rpc import Chat, channel_to, daisi_client, scripted_grpc
from tests.support.scripted_pools import scripted_service
from tests.support.server import serve
from tests.support.tiny_models import make_tiny_model
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError

CREATE_SESSION = "/daisi.protos.v1.SessionsProto/Create"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_tiny_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "authority")
    authority.private_key_pem.write_to_path(folder / "other-key")
    issued.cert_chain_pems[0].write_to_path(folder / "cert")
    issued.private_key_pem.write_to_path(folder / "key")
    return folder


def test_the_real_command_serves_both_ports_over_tls(model, pem):
    options = ("--tls-cert", pem / "cert", "--tls-key", pem / "key", "--api-key", "k")
    with serve(model, "--grpc-port", 0, *options) as server:
        words = shlex.split(re.search(r"^curl .*", server.output, re.MULTILINE)[0])
        assert "fork" not in server.output
        assert words[1].startswith("https://127.0.0.1:") and "--cacert" in words
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(
                context=ssl.create_default_context(cafile=pem / "authority")
            ),
        )
        body = words[-1][:-1] + ', "stream": true, "max_tokens": 8}'
        with opener.open(urllib.request.Request(words[1], body.encode(), server.headers)) as reply:
            assert reply.read().endswith(b"data: [DONE]\n\n")

        port = int(re.search(r"gRPC at 127.0.0.1:(\d+)", server.output)[1])
        trust = grpc.ssl_channel_credentials((pem / "authority").read_bytes())
        with (
            grpc.secure_channel(f"127.0.0.1:{port}", trust) as channel,
            daisi_client(port) as client,
        ):
            client.session._channel = client.inference._channel = channel  # It takes no authority.
            assert Chat(client).say(max_tokens=20, PreventEOS=True, Seed=1)
        with channel_to(port) as plain, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            plain.unary_unary(CREATE_SESSION)(b"", timeout=30)
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("key", "problem"),
    [(None, "go together"), ("missing", "No such file"), ("other-key", "its own unencrypted key")],
)
def test_bad_tls_files_are_one_line(pem, key, problem):
    with pytest.raises(StartupError, match=problem):
        files = {"tls_cert": str(pem / "cert"), "tls_key": key and str(pem / key)}
        listen(ServeSettings(model="any", port=0, **files))


def test_the_grpc_port_is_never_shared(model):
    with scripted_grpc(scripted_service(model)) as port:
        with pytest.raises(StartupError, match=f"Port {port} .* in use.* with --grpc-port"):
            listen(ServeSettings(model="any", port=0), grpc_port=port)
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port), reuse_port=True)
