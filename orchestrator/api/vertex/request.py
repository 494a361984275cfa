"""Finds the texts in a request. It reads the JSON form, which gRPC messages are turned into."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from orchestrator.api.core.fields import Fields
from orchestrator.api.core.service import Service
from orchestrator.api.errors import check_free_form, check_size, invalid
from wire_protocol.config import limits

_STRUCTURED_PARTS = ("function_call", "function_response")
_SCHEMAS = ("response_schema", "response_json_schema")


class Passage(NamedTuple):
    text: str
    role: str = ""
    is_instance: bool = False  # a whole prompt, which gets the tokenizer's BOS


def read_passages(body: Fields, service: Service, counting: bool) -> list[Passage]:
    """Returns the texts to tokenize. It can be slow, so call it in a thread."""
    _check_resource(service, body.require("endpoint", str))
    if model := body.take("model", str):
        _check_resource(service, model)
    passages = list(map(_read_instance, body.each("instances", limits.MAX_MESSAGES)))
    contents = body.each("contents", limits.MAX_MESSAGES)
    if not passages and not contents:
        raise invalid("contents", "or instances must have at least one entry")
    if counting:
        if (key := _key(body, "system_instruction")) in body:
            contents.append(body.nested(key))
        passages += _read_declarations(body)
    for content in contents:
        passages += _read_content(content)
        check_size("contents", len(passages), limits.MAX_MESSAGES, "or more parts and instances")
    body.finish()
    characters = sum(len(passage.text) for passage in passages)
    check_size("The request", characters, limits.MAX_TEXT_CHARS, "characters")
    return passages


def _check_resource(service: Service, resource: str) -> None:
    """Clients spell the model `org/m` as `publishers/org/models/m`, and `m` with any publisher."""
    if resource.startswith("projects/"):
        resource = resource.split("/", 4)[-1]
    match resource.split("/", 3):
        case ["endpoints", _]:
            return  # An endpoint is a deployment, and this server is one.
        case ["publishers", publisher, "models", name]:
            names = [name, f"{publisher}/{name}"]
        case _:
            names = [resource.removeprefix("models/")]
    if not set(names).intersection(service.model_names):
        service.check_model(names[-1])


def _key(fields: Fields, snake_case: str) -> str:
    first, *rest = snake_case.split("_")
    return fields.spelling(first + "".join(map(str.title, rest)), snake_case)


def _read_instance(instance: Fields) -> Passage:
    text = instance.require(instance.spelling("prompt", "content"), str)
    instance.finish()
    return Passage(text, is_instance=True)


def _read_content(content: Fields) -> Iterator[Passage]:
    role = content.take("role", str, "")
    check_size(content.path("role"), len(role), limits.MAX_NAME_CHARS, "characters")
    for part in content.each("parts", limits.MAX_MESSAGES):
        texts = [part.take("text", str)] if "text" in part else []
        texts += _take_as_json(part, _STRUCTURED_PARTS)
        part.finish(harmless=("thought", "thoughtSignature", "thought_signature"))
        if len(texts) != 1:
            problem = "must each have one of text, functionCall and functionResponse"
            raise invalid(content.path("parts"), problem)
        yield Passage(texts[0], role)
    content.finish()


def _read_declarations(body: Fields) -> Iterator[Passage]:
    check_free_form("tools", body.peek("tools"))
    for tool in body.each("tools", limits.MAX_TOOLS):
        for declaration in tool.take(_key(tool, "function_declarations"), list[dict[str, Any]], []):
            yield Passage(_as_json(declaration))
        tool.finish()
    # Nothing else in it can change a count.
    config = body.nested(_key(body, "generation_config"))
    yield from map(Passage, _take_as_json(config, _SCHEMAS))


def _take_as_json(fields: Fields, names: tuple[str, ...]) -> list[str]:
    values = (fields.take_free_form(_key(fields, name)) for name in names)
    return [_as_json(value) for value in values if value is not None]


def _as_json(value: dict[str, Any]) -> str:
    """Writes canonical JSON, since gRPC's objects have no order and only float numbers."""
    plain = json.loads(json.dumps(value), parse_float=_whole_if_possible)
    return json.dumps(plain, ensure_ascii=False, sort_keys=True)


def _whole_if_possible(number: str) -> float:
    return int(number[:-2]) if number.endswith(".0") else float(number)
