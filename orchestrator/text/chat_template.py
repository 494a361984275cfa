"""Renders a model's chat template in a sandbox, with the results that transformers gives."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.utils
from jinja2.sandbox import ImmutableSandboxedEnvironment

from wire_protocol.errors import RequestError, StartupError


def read_settings(path: Path) -> dict[str, Any]:
    """Reads one of a model's optional JSON files."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its body."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _OwnList(list[Any]):
    """A list that a template made in a `namespace`, and so may change. Kimi's queues ids in one."""


def _namespace(*mappings: Any, **values: Any) -> jinja2.utils.Namespace:
    own = {name: _OwnList(each) if type(each) is list else each for name, each in values.items()}
    return jinja2.utils.Namespace(*mappings, **own)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_own or super().is_safe_attribute(obj, attr, value)


_SANDBOX = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["namespace"] = _namespace
_SANDBOX.globals["raise_exception"] = _raise_exception
_SANDBOX.globals["strftime_now"] = lambda format: datetime.now().strftime(format)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        try:
            self.variables = jinja2.meta.find_undeclared_variables(_SANDBOX.parse(source))
            self._template = _SANDBOX.from_string(source)
        except jinja2.TemplateError as error:
            raise StartupError(f"The chat template does not compile: {error}") from error
        # Each render copies these, and copying Jinja's ChainMap takes as long as all the rest.
        self._template.globals = dict(self._template.globals)

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        defaults = {"tools": None, "documents": None, **self._special_tokens}
        try:
            return self._template.render(defaults | variables, messages=messages)
        except Exception as error:  # A template is a program, and may raise anything.
            problem = f"messages were refused by the model's chat template: {error}"
            raise RequestError(problem, "messages") from error


def load_chat_templates(folder: Path, override: str | None = None) -> dict[str, ChatTemplate]:
    """Loads the templates by name: `default`, sometimes `tool_use`, and none for a base model.

    `override` is the text of a template that takes the place of all the model's own.
    """
    settings = read_settings(folder / "tokenizer_config.json")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (read_settings(folder / "special_tokens_map.json") | settings).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    sources = _sources(folder, settings) if override is None else {"default": override}
    return {
        name: ChatTemplate(sources[name].removeprefix("\ufeff"), special_tokens)
        for name in ("default", "tool_use")
        if name in sources
    }


def _sources(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    if files:
        return {name: path.read_text(encoding="utf-8") for name, path in files.items()}

    stored = (settings | read_settings(folder / "chat_template.json")).get("chat_template") or []
    if isinstance(stored, str):
        return {"default": stored}
    return {entry["name"]: entry["template"] for entry in stored}
