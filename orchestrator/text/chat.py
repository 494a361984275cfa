"""Turns a conversation into a prompt, with its tools described in a way the model can follow."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.text.call_ids import fit_ids
from orchestrator.text.chat_template import ChatTemplate, load_chat_templates, read_settings
from orchestrator.text.harmony import MARKERS
from orchestrator.text.harmony_history import fit_message, fit_tool
from orchestrator.text.history import fit_history, shape_contents
from orchestrator.text.messages import Message, map_texts
from orchestrator.text.reasoning import ThinkingTags
from orchestrator.text.response_template import ResponseTemplate
from orchestrator.text.template_traits import TemplateTraits
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tool_formats import HARMONY, Tool
from orchestrator.text.tool_layout import ToolLayout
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
    has_grammar: bool = False  # whether one will hold the reply, which `response_template` cannot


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
        self._plain = _Layout(plain, TemplateTraits(plain, with_tools=False)) if plain else None
        self._with_tools = None
        self._tools = ToolLayout()
        if for_tools:
            self._with_tools = _Layout(for_tools, TemplateTraits(for_tools, with_tools=True))
            self._tools = ToolLayout.of(*self._with_tools)
        self.tool_format = self._tools.format
        self.is_harmony = self.tool_format is HARMONY
        self.thinking_tags = ThinkingTags.of_template(plain.source if plain else "")
        self.variables = plain.variables if plain else set()
        self.response_template: ResponseTemplate | None = None
        self.tool_summary = f"{self.tool_format.name} format"  # for the start-up's output
        if not self._tools.lists_tools:
            self.tool_summary += ", which the server describes in the system prompt"
        takes_tools = bool(for_tools and "tools" in for_tools.variables)
        self.has_unknown_tool_format = takes_tools and not self._tools.is_native
        if self.has_unknown_tool_format:
            self._use_response_template(folder if template is None else None)

        markers = MARKERS if self.is_harmony else self.tool_format.markers
        written = " ".join((*markers, *self.thinking_tags))
        if self.response_template:
            written += self.response_template.text
        # These are the control tokens in the markers of calls and reasoning.
        self.marker_ids = tokenizer.control_ids_in(written) if tokenizer else {}
        layouts = filter(None, (self._plain, self._with_tools))
        written += "".join(each.template.source + each.traits.written for each in layouts)
        self._as_plain_text: Callable[[str], str] = tokenizer.guard(written) if tokenizer else str
        self._image_marker = self._plain.traits.image_marker if self._plain and takes_images else ""
        added_ids = tokenizer.added_ids if tokenizer else {}
        self._has_thinking_tokens = all(tag in added_ids for tag in self.thinking_tags)
        self.may_reason = self._has_thinking_tokens or self.is_harmony

    def _use_response_template(self, folder: Path | None) -> None:
        """A checkpoint's `response_template` describes only what its own chat template asks for."""
        settings = read_settings(folder / "tokenizer_config.json") if folder else {}
        if not (definition := settings.get("response_template")):
            self.tool_summary += ", as the chat template's own format is not known"
            return
        try:
            self.response_template = ResponseTemplate(definition)
            self.tool_summary = "the checkpoint's response_template, and Hermes under a grammar"
        except ImportError:
            self.tool_summary += ". For the model's own: pip install 'twinpool[response-templates]'"
        except (ValueError, TypeError) as error:
            self.tool_summary += f", as the checkpoint's response_template is unusable: {error}"

    def render(self, conversation: Conversation) -> str:
        if not self._plain:
            problem = "messages cannot be used, as this model has no chat template. Send a prompt."
            raise RequestError(problem, "messages")
        (template, traits), messages = self._plain, self._guarded(conversation)
        tools = [fit_tool(t) if self.is_harmony else t.definition for t in conversation.tools]
        variables = conversation.template_variables
        if self._image_marker:
            messages, tools, variables = map_texts([messages, tools, variables], self._unmarked)
        variables = variables | {"add_generation_prompt": conversation.add_generation_prompt}
        if self.is_harmony:
            messages = [fit_message(message, self._as_plain_text) for message in messages]
        is_own = self.response_template and not conversation.has_grammar
        if not is_own:
            messages = self._tools.fill_in(messages, tools)
        if tools and self._with_tools and (is_own or self._tools.lists_tools):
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
        tags = self.thinking_tags
        is_settled = tags.opened_by(prompt) or prompt.rstrip().endswith(tags.closer)
        return tags if is_open and not is_settled else None

    def _guarded(self, conversation: Conversation) -> list[Message]:
        """Escapes markers, so that no text of a user's can end a turn or make a call.

        A model repeats what users and tools say, so its own messages are escaped too.
        """
        messages = fit_ids(conversation.messages, self.tool_format)
        guarded = [self._guarded_message(each, bool(conversation.tools)) for each in messages]
        if conversation.continue_final_message and messages[-1]["role"] == "assistant":
            guarded[-1]["content"] = messages[-1]["content"]  # The client writes this reply.
        return guarded

    def _guarded_message(self, message: Message, has_tools: bool) -> Message:
        if message["role"] == "system":
            return message
        guarded = {key: map_texts(value, self._as_plain_text) for key, value in message.items()}
        content = message["content"]
        if message["role"] == "assistant" and isinstance(content, str):
            # Templates look for reasoning in the text, and a client that lists no tools may have
            # asked for calls in its own words.
            calls = () if has_tools or self.is_harmony else self.tool_format.markers
            if guarded["content"] != content:
                guarded["content"] = self._guarded_but(content, (*self.thinking_tags, *calls))
        return guarded

    def _guarded_but(self, text: str, kept: tuple[str, ...]) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, kept))})", text)
        between = pieces[::2]
        pieces[::2] = escaped = [*map(self._as_plain_text, between)]
        # A template may cut the reasoning out, and so join what stood on its two sides.
        for step in (1, 2):
            if self._as_plain_text("".join(between[::step])) != "".join(escaped[::step]):
                return self._as_plain_text(text)
        return "".join(pieces)

    def _unmarked(self, text: str) -> str:
        """Escapes the image marker in any text, so that only a real image can place one."""
        marker = self._image_marker
        return text.replace(marker, self._as_plain_text(marker)) if marker in text else text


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
