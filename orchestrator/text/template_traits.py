"""Learns which shapes of conversation a chat template keeps, by rendering samples of them.

A template says nothing when it drops a message, and its source is too free to be read for that.
"""

import json
import re
from typing import Any

from orchestrator.text.chat_template import ChatTemplate
from orchestrator.text.messages import Message, as_parts
from orchestrator.text.tool_formats import Tool
from wire_protocol.errors import RequestError

_WORD = re.compile(r"sample\d+x")
# A template that takes parts for a string prints them as Python or JSON.
_PRINTED_PART = re.compile(r"""text\\?["']: \\?["']sample""")
_PARAMETERS = {"type": "object", "properties": {}}
_FUNCTION = {"name": "look", "description": "Looks closely", "parameters": _PARAMETERS}
SAMPLE_TOOL = Tool("look", _PARAMETERS, False, {"type": "function", "function": _FUNCTION})


class TemplateTraits:
    def __init__(self, template: ChatTemplate, with_tools: bool) -> None:
        self._template = template
        self._variables = {"tools": [SAMPLE_TOOL.definition]} if with_tools else {}
        self._words = 0
        self.written = ""  # all that the samples came to, which shows the template's markers
        self.needs_parts: set[str] = set()  # the roles whose text is lost if it is a string
        self.takes_parts: set[str] = set()  # the roles in which it places an image
        self.image_marker = ""  # what it writes for an image in a user's message
        self.needs_text_arguments = False
        self.needs_null_content = False  # in a message that has only calls

        system, user, answer = (self._said(role) for role in ("system", "user", "assistant"))
        again, call, result = self._said("user"), self._calls(1), self._result(0)
        self._learn_content([], user, [])
        self._learn_content([user], answer, [again])
        self._learn_content([], system, [user])
        self._learn_calls(user, call, result)
        self._learn_content([user, call], result, [])

        self.refuses_system = self._render([system, user]) is None
        self.drops_system = self._loses([system, user], unlike=[user])
        self.system_needs_user_last = self._loses([system, user, answer], unlike=[user, answer])
        more = self._said("system")
        self.one_system = self._loses([system, more, user], unlike=[user]) or self._loses(
            [system, user, answer, more, again], unlike=[user, answer, again]
        )
        self.alternates = self._loses([user, again], unlike=[user])

        one_call = [user, call, result]
        self.one_call = self._loses([user, self._calls(2), result, self._result(1)], one_call)
        self.drops_text_of_calls = self._loses([user, call | answer, result], one_call)
        self.needs_object_arguments = self._loses([user, self._calls(1, True), result], one_call)

        # This is the prompt from a user's words on, through a call, if the template writes calls.
        after_user = (self._render(one_call) or "").partition(user["content"])[2]
        self.sample_call = after_user if _WORD.findall(str(call))[0] in after_user else ""
        self.writes_results = result["content"] in after_user

    def shape_calls(self, message: Message) -> Message:
        """Gives a message with calls the types that the template reads."""
        if "tool_calls" not in message:
            return message
        if self.needs_text_arguments:
            message = message | {"tool_calls": [*map(_with_text, message["tool_calls"])]}
        is_null = self.needs_null_content and not message["content"]
        return message | {"content": None} if is_null else message

    def _learn_calls(self, user: Message, call: Message, result: Message) -> None:
        """Takes the first types with which a call is kept. DeepSeek's templates need the later."""
        sample = [user, call, result]
        for types in ((False, False), (True, False), (False, True), (True, True), (False, False)):
            self.needs_text_arguments, self.needs_null_content = types
            if self._keeps(sample):
                break

    def _word(self) -> str:
        self._words += 1
        return f"sample{self._words}x"

    def _said(self, role: str) -> Message:
        return {"role": role, "content": self._word()}

    def _calls(self, count: int, as_text: bool = False) -> Message:
        calls = []
        for index in range(count):
            arguments: Any = self._word() if as_text else {"at": self._word()}
            function = {"name": "look", "arguments": arguments}
            calls.append({"id": f"call0000{index}", "type": "function", "function": function})
        return {"role": "assistant", "content": "", "tool_calls": calls}

    def _result(self, index: int) -> Message:
        return self._said("tool") | {"tool_call_id": f"call0000{index}"}

    def _learn_content(self, before: list[Message], message: Message, after: list[Message]) -> None:
        role, text = message["role"], message["content"]
        in_parts = message | {"content": as_parts(text)}
        if self._loses([*before, message, *after], unlike=[*before, in_parts, *after]):
            self.needs_parts.add(role)
        end = self._word()
        shown = message | {"content": [*as_parts(text), {"type": "image"}, *as_parts(end)]}
        prompt = self._render([*before, shown, *after]) or ""
        between = re.search(f"{text}(.*){end}", prompt, re.DOTALL)
        if between and (marker := between[1].strip()) and not _PRINTED_PART.search(prompt):
            if role == "user":
                self.image_marker = marker
            if self.image_marker and self.image_marker in marker:
                self.takes_parts.add(role)

    def _loses(self, sample: list[Message], unlike: list[Message]) -> bool:
        """Whether `sample` is refused or loses text, though the simpler `unlike` is kept."""
        return self._keeps(unlike) and not self._keeps(sample)

    def _keeps(self, sample: list[Message]) -> bool:
        prompt = self._render(sample) or ""
        is_whole = all(word in prompt for word in _WORD.findall(str(sample)))
        return is_whole and not _PRINTED_PART.search(prompt)

    def _render(self, sample: list[Message]) -> str | None:
        shaped = [
            each | {"content": as_parts(each["content"])}
            if each["role"] in self.needs_parts
            else each
            for each in sample
        ]
        shaped = [*map(self.shape_calls, shaped)]
        try:
            prompt = self._template.render(shaped, add_generation_prompt=True, **self._variables)
        except RequestError:
            return None
        self.written += prompt
        return prompt


def _with_text(call: Message) -> Message:
    function = call["function"]
    if isinstance(function["arguments"], str):
        return call
    text = json.dumps(function["arguments"], ensure_ascii=False)
    return call | {"function": function | {"arguments": text}}
