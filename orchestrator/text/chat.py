"""Turns a conversation into a prompt, with its tools described in a way the model can follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.text.chat_template import ChatTemplate, load_chat_templates
from orchestrator.text.harmony_history import fit_message, fit_tool
from orchestrator.text.history import fit_history, shape_contents
from orchestrator.text.messages import Message, map_texts
from orchestrator.text.reasoning import ThinkingTags
from orchestrator.text.template_traits import TemplateTraits
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tool_formats import HARMONY, HERMES, Tool, ToolFormat, detect_format
from orchestrator.text.tools_as_text import tools_as_text
from wire_protocol.errors import RequestError

# Marks where a message that is to be continued ends. It is a private-use character.
_CURSOR = "\U0010fffd"


class ImageInput(NamedTuple):
    url: str
    close_ups: bool = True  # whether the model sees it in tiles, as well as whole


@dataclass
class Conversation:
    """The input of a chat template. Unlike in OpenAI's API, a call's arguments are an object."""

    messages: list[Message]
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: dict[str, Any] = field(default_factory=dict)


class _Layout(NamedTuple):
    template: ChatTemplate
    traits: TemplateTraits


class ChatFormat:
    """One model's chat templates, with its formats for tool calls and reasoning."""

    def __init__(
        self,
        folder: Path,
        takes_images: bool = False,
        tokenizer: Tokenizer | None = None,
        template: str | None = None,
    ) -> None:
        """`template` is the text of a chat template, to be used in place of the model's own."""
        self.takes_images = takes_images
        templates = load_chat_templates(folder, template)
        plain = templates.get("default")
        for_tools = templates.get("tool_use", plain)
        native_tools = _native_format(for_tools)
        self.tool_format = native_tools or HERMES
        self.has_unknown_tool_format = not native_tools and bool(
            for_tools and "tools" in for_tools.variables
        )
        self.is_harmony = self.tool_format is HARMONY
        self.thinking_tags = ThinkingTags.of_template(plain.source if plain else "")
        self.variables = plain.variables if plain else set()

        self._plain = _Layout(plain, TemplateTraits(plain, with_tools=False)) if plain else None
        self._with_tools = None
        if for_tools and native_tools:
            self._with_tools = _Layout(for_tools, TemplateTraits(for_tools, with_tools=True))
        layouts = filter(None, (self._plain, self._with_tools))
        written = "".join(each.template.source + each.traits.written for each in layouts)
        self._as_plain_text: Callable[[str], str] = tokenizer.guard(written) if tokenizer else str
        self._image_marker = self._plain.traits.image_marker if self._plain and takes_images else ""
        added_ids = tokenizer.added_ids if tokenizer else {}
        self._has_thinking_tokens = all(tag in added_ids for tag in self.thinking_tags)
        self.may_reason = self._has_thinking_tokens or self.is_harmony

    def render(self, conversation: Conversation) -> str:
        if not self._plain:
            problem = "messages cannot be used, as this model has no chat template. Send a prompt."
            raise RequestError(problem, "messages")
        (template, traits), messages = self._plain, [*map(self._guarded, conversation.messages)]
        tools = [fit_tool(t) if self.is_harmony else t.definition for t in conversation.tools]
        variables = conversation.template_variables
        if self._image_marker:
            messages, tools, variables = map_texts([messages, tools, variables], self._unmarked)
        variables = variables | {"add_generation_prompt": conversation.add_generation_prompt}
        if self.is_harmony:
            messages = [fit_message(message, self._as_plain_text) for message in messages]
        if not self._with_tools:
            messages = tools_as_text(messages, tools)
        elif tools:
            (template, traits), variables["tools"] = self._with_tools, tools
        messages = fit_history(messages, traits)

        if conversation.continue_final_message:
            return _render_unfinished(_Layout(template, traits), messages, variables)
        return template.render(shape_contents(messages, traits), **variables)

    def optional_thinking(self, prompt: str, continues_message: bool) -> ThinkingTags | None:
        """Returns the thinking tags if the model may open a block, which a grammar must allow.

        A prompt that ends with either tag has settled whether the model thinks.
        """
        is_open = self._has_thinking_tokens and not continues_message
        if is_open and not prompt.rstrip().endswith(self.thinking_tags):
            return self.thinking_tags
        return None

    def _guarded(self, message: Message) -> Message:
        """Escapes special tokens, so that a user's or a tool's text cannot end or begin a turn."""
        if message["role"] not in ("user", "tool"):
            return message
        guarded = message.copy()
        for key in ("content", "name", "tool_call_id"):
            if key in message:
                guarded[key] = map_texts(message[key], self._as_plain_text)
        return guarded

    def _unmarked(self, text: str) -> str:
        """Escapes the image marker in any text, so that only a real image can place one."""
        marker = self._image_marker
        return text.replace(marker, self._as_plain_text(marker)) if marker in text else text


def _native_format(template: ChatTemplate | None) -> ToolFormat | None:
    return detect_format(template.source) if template and "tools" in template.variables else None


def _render_unfinished(layout: _Layout, messages: list[Message], variables: dict[str, Any]) -> str:
    *earlier, last = messages
    if isinstance(last["content"], str):
        marked = last | {"content": last["content"] + _CURSOR}
        shaped = shape_contents([*earlier, marked], layout.traits)
        prompt, cursor, _ = layout.template.render(shaped, **variables).rpartition(_CURSOR)
        if cursor:
            return prompt
    problem = "continue_final_message needs a last message whose text the chat template keeps."
    raise RequestError(problem, "continue_final_message")
