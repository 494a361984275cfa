"""Vertex's token calls: REST through `google-genai`, and gRPC."""

import base64

import grpc
import pytest

from orchestrator.api.vertex.methods import SCHEMA
from tests.support.rpc import channel_to, scripted_grpc
from tests.support.scripted_pools import MODEL, http_endpoint, ids_of
from wire_protocol.config import limits

ENDPOINT = "projects/p/locations/l/publishers/{}/models/{}".format(*MODEL.split("/"))
TEXTS = ["Hi there", "  naïve 𓀀 字\n", ""]
CONTENTS = [
    {"role": "user", "parts": [{"text": TEXTS[0]}, {"text": TEXTS[1]}]},
    {"role": "model", "parts": [{"text": TEXTS[2]}]},
]


def genai_client(endpoint, key="k", **options):
    from google import genai  # after `tests.support.rpc` has turned its look-ups off

    address = {"base_url": f"http://127.0.0.1:{endpoint.port}"}
    return genai.Client(vertexai=True, api_key=key, http_options=address, **options)


@pytest.fixture(scope="module")
def call(shared_endpoint):
    with (
        scripted_grpc(shared_endpoint.service, api_key=("k",)) as port,
        channel_to(port) as channel,
    ):

        def call(method, key=("authorization", "Bearer k"), **fields):
            name = method.partition("/")[2]
            request = SCHEMA.message(f"{name}Request")(**{"endpoint": ENDPOINT} | fields)
            stub = channel.unary_unary(f"/google.cloud.aiplatform.{method}")
            reply = stub(request.SerializeToString(), metadata=[key], timeout=60)
            return SCHEMA.message(f"{name}Response").FromString(reply)

        yield call


def assert_exact(infos):
    assert [info.role for info in infos] == ["user", "user", "model"]
    assert [list(info.token_ids) for info in infos] == [ids_of(text) for text in TEXTS]
    assert [b"".join(info.tokens) for info in infos] == [text.encode() for text in TEXTS]


@pytest.mark.parametrize("options", [{}, {"project": "p", "location": "l"}])
def test_the_genai_client(endpoint, options):
    with genai_client(endpoint, **options) as client:
        assert_exact(client.models.compute_tokens(model=MODEL, contents=CONTENTS).tokens_info)
        total = sum(len(ids_of(text)) for text in TEXTS)
        assert client.models.count_tokens(model=MODEL, contents=CONTENTS).total_tokens == total
        config = {
            "system_instruction": "Be brief.",
            "tools": [{"function_declarations": [{"name": "clock"}]}],
            "generation_config": {"temperature": 0.5},
        }
        total += len(ids_of("Be brief.")) + len(ids_of('{"name": "clock"}'))
        counted = client.models.count_tokens(model=MODEL, contents=CONTENTS, config=config)
        assert counted.total_tokens == total


def test_the_genai_client_understands_refusals(endpoint):
    from google.genai.errors import ClientError

    with http_endpoint(endpoint.service, api_key="secret") as guarded:
        for key, model, status in (("k", MODEL, "UNAUTHENTICATED"), ("secret", "x", "NOT_FOUND")):
            with genai_client(guarded, key) as client, pytest.raises(ClientError) as refusal:
                client.models.count_tokens(model=model, contents="Hi")
            assert refusal.value.status == status


def test_instances_in_plain_json(endpoint):
    long = "Many words, 𓀀 and more. " * 1000
    body = {"instances": [{"prompt": "Hi there"}, {"content": long}]}
    short, whole = endpoint.call("/v1/endpoints/7:computeTokens?$alt=json", body).json["tokensInfo"]
    assert short == {"tokens": ["SGk=", "IHRoZXJl"], "tokenIds": list(map(str, ids_of("Hi there")))}
    assert b"".join(map(base64.b64decode, whole["tokens"])) == long.encode()
    assert list(map(int, whole["tokenIds"])) == ids_of(long)

    body = {"instances": [{"prompt": "Hi"}], "system_instruction": {"parts": [{"text": " there"}]}}
    assert endpoint.call(f"/v1/{ENDPOINT}:countTokens", body).json == {
        "totalTokens": 2,
        "totalBillableCharacters": 7,
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 2}],
    }


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"{", "not a JSON object"),
        ({}, "contents or instances"),
        ({"instances": [{"prompt": 1}]}, "instances[0].prompt"),
        ({"contents": [{"parts": [{"inlineData": {}}]}]}, "contents[0].parts[0].inlineData"),
        ({"contents": [{"parts": [{}]}]}, "contents[0].parts must"),
        ({"contents": CONTENTS, "tools": [{"googleSearch": {}}]}, "tools[0].googleSearch"),
        ({"instances": [{"prompt": "x" * (limits.MAX_TEXT_CHARS // 2)}] * 3}, "characters"),
    ],
)
def test_bad_input_is_named_in_googles_shape(endpoint, body, named):
    answer = endpoint.call(f"/v1beta1/{ENDPOINT}:countTokens", body)
    error = answer.json["error"]
    assert (answer.status, error["code"], error["status"]) == (400, 400, "INVALID_ARGUMENT")
    assert named in error["message"]


@pytest.mark.parametrize(
    ("version", "counter"), [("v1", "LlmUtilityService"), ("v1beta1", "PredictionService")]
)
def test_grpc_agrees_with_rest(endpoint, call, version, counter):
    assert_exact(call(f"{version}.LlmUtilityService/ComputeTokens", contents=CONTENTS).tokens_info)
    schema = {"type": "OBJECT", "properties": {"b": {"type": "STRING"}, "a": {"type": "NUMBER"}}}
    body = {
        "contents": [*CONTENTS, {"parts": [{"function_call": {"name": "f", "args": {"a": 1}}}]}],
        "tools": [{"function_declarations": [{"name": "f", "parameters": schema}]}],
    }
    rest = endpoint.call(
        f"/{version}/{ENDPOINT}:countTokens", body | {"instances": [{"prompt": "Hi"}]}
    )
    instances = [{"struct_value": {"prompt": "Hi"}}]
    key = ("x-goog-api-key", "k")
    counted = call(f"{version}.{counter}/CountTokens", key, instances=instances, **body)
    assert counted.total_tokens == rest.json["totalTokens"]
    assert counted.prompt_tokens_details[0].token_count == counted.total_tokens


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"key": ("authorization", "Bearer no")}, "UNAUTHENTICATED", "API key"),
        ({"endpoint": "publishers/google/models/x"}, "NOT_FOUND", "does not exist"),
        ({"contents": [{"parts": [{"file_data": b""}]}]}, "INVALID_ARGUMENT", "fileData"),
        ({"contents": [{}] * 70_000}, "INVALID_ARGUMENT", "entries"),
        ({"model": "x" * limits.MAX_GRPC_BYTES}, "RESOURCE_EXHAUSTED", "larger than"),
    ],
)
def test_grpc_refusals(call, fields, status, named):
    with pytest.raises(grpc.RpcError) as refusal:
        call("v1.LlmUtilityService/ComputeTokens", **{"contents": CONTENTS} | fields)
    assert refusal.value.code().name == status
    assert named in refusal.value.details()
