"""Checks chat templates against transformers, our parser and our grammars.

    python -m tests.support.templates FOLDER

For each `*.jinja` there, it builds a model whose tokenizer has that template's markers. Our ids
must equal `apply_chat_template`'s. Each reply that the template writes must parse back, however it
is cut into tokens, and must be allowed by our grammars.
"""

import asyncio
import json
import random
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jinja2
import tokenizers
from transformers import PreTrainedTokenizerFast

from engine_core.sampling.grammar_state import PROMPT_TAIL, GrammarState
from engine_core.sampling.grammars import GrammarCompiler
from engine_core.sampling.vocabulary import Vocabulary
from orchestrator.api.core.chat.events import (
    ReasoningDelta,
    TextDelta,
    ToolCallArguments,
    ToolCallStart,
)
from orchestrator.api.core.chat.prepare import prepare_chat
from orchestrator.api.core.chat.request import ChatRequest, ToolChoice
from orchestrator.api.core.generation import Choice, Ending
from orchestrator.text.call_ids import fit_ids
from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.tool_formats import Tool
from tests.support.scripted_pools import ids_of, scripted_service
from tests.support.tiny_models import EOS_TOKEN_ID, make_tiny_model
from wire_protocol.errors import RequestError, StartupError
from wire_protocol.outputs import Token

# What real tokenizers have as tokens. The XML inside Qwen's and MiniMax's calls is ordinary text.
_MARKER = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}]|\[e~\[|]~b]"
    r"|</?(?:think|(?:minimax:)?tool_call|tool_response|arg_key|arg_value)>"
)
_END_OF_TURN = re.compile(
    r"</s>|<\|(?:im_end|eot_id|call|return|end_of_text|observation|user)\|>|<\|tool_response>"
    r"|<turn\|>|<｜end▁of▁sentence｜>|\[e~\["
)
_PLACE = {
    "type": "object",
    "properties": {
        "lat": {"type": "number"},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["lat"],
}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "Any text"},
        "days": {"type": "integer", "minimum": 0},
        "exact": {"type": "boolean"},
        "place": _PLACE,
        "unit": {"type": "string", "enum": ["C", "F"]},
        "zip": {"type": "string"},
    },
    "required": ["code"],
}
_NOTHING = {"type": "object", "properties": {}}
TOOLS = [
    Tool(name, schema, True, {"type": "function", "function": function})
    for name, schema in [("get_weather", _PARAMETERS), ("now", _NOTHING)]
    for function in [{"name": name, "description": "Tells", "parameters": schema}]
]
_TEXT = 'if a < b:\n\tprint("é🦙\\n", {1: [2]})  # </b>, too'
_ARGUMENTS = {"code": _TEXT, "days": 3, "exact": True, "place": {"lat": -1.5, "tags": ["a", ""]}}
CALLS = [
    ("get_weather", _ARGUMENTS | {"unit": "C", "zip": "007"}),
    ("now", {}),
    ("get_weather", {"code": " 12\n"}),
]
_THOUGHT = "Hm, so.\nLook it up."
USER = {"role": "user", "content": "How is the wéather?"}


def calling(calls, content="", **more):
    listed = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "21 °C"} for c in listed]
    return [{"role": "assistant", "content": content, "tool_calls": listed, **more}, *results]


_SYSTEM, _ANSWER = (
    {"role": "system", "content": "Be brief."},
    {"role": "assistant", "content": "Ok"},
)
_AGAIN = {"role": "user", "content": "And now?"}
_CHATS = {
    "plain": ([USER], []),
    "turns": ([_SYSTEM, USER, _ANSWER, _AGAIN], []),
    "reasoning": ([USER, _ANSWER | {"reasoning_content": _THOUGHT}, _AGAIN], []),
    "reasoning in text": (
        [USER, _ANSWER | {"content": "<think>\nHm\n</think>\n\nOk"}, _AGAIN],
        [],
    ),
    "tools": ([_SYSTEM, USER], TOOLS),
    "result": ([USER, *calling(CALLS[:1])], TOOLS),
    "parallel": ([USER, *calling(CALLS)], TOOLS),
    "reasoned call": ([USER, *calling(CALLS[:1], reasoning_content=_THOUGHT)], TOOLS),
    "later turn": ([USER, *calling(CALLS[:1]), _ANSWER, _AGAIN], TOOLS),
}


class TemplateModel:
    """A tiny model with a chat template, a token for each byte, and one for each marker."""

    def __init__(self, source, folder, marker_tokens=True, **settings):
        markers = sorted(set(_MARKER.findall(source))) if marker_tokens else []
        make_tiny_model("llama", folder)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_special_tokens(["<s>", "</s>", *markers])
        backend.save(str(folder / "tokenizer.json"))
        size = backend.get_vocab_size()
        config = json.loads((folder / "config.json").read_bytes())
        config |= {"vocab_size": size, "max_position_embeddings": 16384}
        (folder / "config.json").write_text(json.dumps(config))
        ends = {"bos_token": "<s>", "eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(ends | settings))
        (folder / "chat_template.jinja").write_text(source)
        self.source, self.service = source, scripted_service(folder)
        self.service.pools.context_length = 16384
        self.format = self.service.chat.tool_format
        self._oracle = PreTrainedTokenizerFast(tokenizer_object=backend, **ends)
        self._vocabulary = Vocabulary(folder, size, frozenset([EOS_TOKEN_ID]))
        self._compiler = GrammarCompiler(self._vocabulary)
        self.notes = set()
        self.call_ids = []  # of the last reply parsed

    def prepare(self, messages, tools=TOOLS, mode="auto", json_schema=None, **variables):
        """Returns the request and its `ReplyFormat`. The grammar is compiled only if it is used."""
        chat = ChatRequest(messages, (), tools, ToolChoice(mode), template_variables=variables)
        chat.base.sampling_params.json_schema = json_schema
        with mock.patch.object(self.service._checks, "is_needed", return_value=False):
            return asyncio.run(prepare_chat(self.service, chat))

    def oracle(self, messages, tools, prompts=True, **variables):
        """Returns transformers' text."""
        options = {"tools": [tool.definition for tool in tools] or None, "tokenize": False}
        options |= {"chat_template": self.source, "add_generation_prompt": prompts, **variables}
        try:
            return self._oracle.apply_chat_template(messages, **options)
        except jinja2.exceptions.SecurityError:
            self.notes.add("transformers runs it only if it may change its own lists")
            with mock.patch("jinja2.sandbox.modifies_known_mutable", return_value=False):
                return self._oracle.apply_chat_template(messages, **options)

    def oracle_ids(self, text):
        return self._oracle.encode(text, add_special_tokens=False)

    def ids(self, text):
        return ids_of(text, self.service.tokenizer)

    def grammar(self, request):
        tail = request.input_ids[-PROMPT_TAIL:]
        return GrammarState(request, tail, self._vocabulary, self._compiler).advance([])

    def allows(self, request, ids):
        state = self.grammar(request)
        for token in [*ids, EOS_TOKEN_ID]:
            if state.bitmask and not state.bitmask[token // 8] >> token % 8 & 1:
                return False
            state.advance([token])
        return True

    def parse(self, prepared, ids, rng=None, ending=Ending.STOP):
        """Returns the reasoning, the content and the calls. With `rng`, it feeds random runs."""
        request, format = prepared
        tokenizer = self.service.tokenizer
        shown = Detokenizer(tokenizer, tokenizer.special_ids_but(format.markers))
        choice = Choice(0, request.sampling_params, shown)
        parser, events, share = format.parser(choice), [], rng.random() ** 2 if rng else 0
        for id in ids:
            choice.add(Token(id), None)
            if rng and rng.random() < share:
                events += parser.feed(choice.take_text())
        choice.end(ending)
        events += parser.feed(choice.take_text())

        def text(kind, index=None):
            own = (e for e in events if isinstance(e, kind) and getattr(e, "index", None) == index)
            return "".join(event.text for event in own)

        starts = [event for event in events if isinstance(event, ToolCallStart)]
        self.call_ids = [each.id for each in starts]
        calls = [(each.name, text(ToolCallArguments, each.index)) for each in starts]
        return text(ReasoningDelta), text(TextDelta), calls

    def written_reply(self, messages, **variables):
        """Returns what the template writes for the first of `messages`, as a model would."""
        prompt = self.oracle([USER], TOOLS, **variables)
        messages = self.shaped(messages)
        whole = self.oracle([USER, *messages], TOOLS, prompts=False, **variables)
        prompt, whole = (text.partition(USER["content"])[2] for text in (prompt, whole))
        tags = self.service.chat.thinking_tags
        if whole.startswith(prompt):
            reply = whole.removeprefix(prompt)
        else:  # The prompt opens or closes a block that the history does not have.
            header = prompt.partition(tags.opener)[0].partition(tags.closer)[0]
            reply = whole.removeprefix(header).split(tags.closer, 1)[-1]
            reply = tags.closer + reply if tags.opened_by(prompt) else reply
        return _END_OF_TURN.split(reply)[0]

    def shaped(self, messages):
        """Returns the messages with the ids and the types that the template asks for."""
        traits = self.service.chat._plain.traits
        return [*map(traits.shape_calls, fit_ids(messages, self.format))]


def check_prompts(model):
    """Returns how many prompts equal transformers'."""
    count, layout = 0, model.service.chat._tools
    for thinks in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        for name, (messages, tools) in _CHATS.items():
            ours = model.prepare(messages, tools, **thinks).request.input_ids
            definitions = [tool.definition for tool in tools]
            given = model.shaped(messages)
            if (filled := layout.fill_in(given, definitions)) != given:
                model.notes.add("both are given the text that the template lacks for tools")
            if name == "parallel" and model.service.chat._with_tools.traits.one_call:
                model.notes.add("both are given parallel calls one by one")
                call, *results = given[1:]
                pairs = zip(call["tool_calls"], results, strict=True)
                filled = [USER, *(m for c, r in pairs for m in (call | {"tool_calls": [c]}, r))]
            text = model.oracle(filled, tools if layout.lists_tools else [], **thinks)
            mine = model.service.tokenizer.decode(ours)
            assert ours == model.oracle_ids(text), f"{name}: {mine!r} is not {text!r}"
            count += 1
    return count


def check_replies(model, seed=0, splits=20):
    """Returns how many replies parsed back, and were allowed by the grammars."""
    chat, rng, count = model.service.chat, random.Random(seed), 0
    if not chat._tools.writes_calls:
        return 0
    turns = [(CALLS[:1], ""), (CALLS[1:2], ""), (CALLS[2:], "Let me see."), (CALLS, "")]
    for thinks in (True, False):
        for calls, said in turns[: 3 if chat._with_tools.traits.one_call else 4]:
            more = {"reasoning_content": _THOUGHT} if thinks and not said else {}
            reply = model.written_reply(calling(calls, said, **more), enable_thinking=thinks)
            ids = model.ids(reply)
            prepared = model.prepare([USER], enable_thinking=thinks)
            reasoning, content, found = parsed = model.parse(prepared, ids)
            assert [(name, json.loads(text)) for name, text in found] == calls, (reply, parsed)
            expected = [text for text in (_THOUGHT, said) if text and text in reply]
            assert [*filter(None, (reasoning.strip(), content.strip()))] == expected, (
                reply,
                parsed,
            )
            assert _THOUGHT not in content, (reply, parsed)
            for _ in range(splits):
                assert model.parse(prepared, ids, rng) == parsed, reply
            assert model.allows(prepared.request, ids), f"auto refuses {reply!r}"
            if not content.strip():
                forced = model.prepare([USER], mode="required", enable_thinking=thinks).request
                assert model.allows(forced, ids), f"required refuses {reply!r}"
            count += 1
    return count


def main(folder):
    failed = 0
    for path in sorted(Path(folder).glob("*.jinja")):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                model = TemplateModel(path.read_text(encoding="utf-8"), Path(scratch))
                print(f"{path.stem}: {model.service.chat.tool_summary}")
                outcome = f"{check_prompts(model)} prompts, {check_replies(model)} replies"
                print(f"    ok: {'; '.join([outcome, *sorted(model.notes)])}")
            except (AssertionError, RequestError, StartupError, jinja2.TemplateError) as error:
                failed += 1
                print(f"    FAILED {path.stem}: {error}")
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1])))
