"""Reads a `SendInferenceRequest` as one more turn of its conversation."""

from dataclasses import dataclass
from typing import Any

from engine_core.config.model import ModelConfig
from engine_core.sampling.grammar_text import bounded_schema
from orchestrator.api.core.chat.prepare import PreparedChat, prepare_chat
from orchestrator.api.core.chat.request import ChatRequest, ToolChoice
from orchestrator.api.core.service import Service
from orchestrator.api.daisi.protocol import OUTPUT_FORMATS, Revision, name_of
from orchestrator.api.daisi.state import Inference
from orchestrator.api.daisi.tools import Toolbox
from orchestrator.api.errors import invalid
from orchestrator.text.messages import Message
from orchestrator.text.tool_formats import Tool
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

# Each field maps to our name for it, and to the default that Daisi's own backend uses.
_SAMPLING: dict[str, tuple[str, Any]] = {
    "TokensKeep": ("tokens_keep", 0),
    "MaxTokens": ("max_new_tokens", 256),
    "Temperature": ("temperature", 0.8),
    "TopP": ("top_p", 0.95),
    "TopK": ("top_k", 40),
    "RepeatPenalty": ("repetition_penalty", 1.1),
    "Seed": ("seed", None),
    "FrequencyPenalty": ("frequency_penalty", 0.0),
    "PresencePenalty": ("presence_penalty", 0.0),
    "MinKeep": ("min_keep", 1),
    "MinP": ("min_p", 0.0),
    "PenalizeNewline": ("penalize_newline", False),
    "PenaltyCount": ("penalty_window", 64),
    "PreventEOS": ("prevent_eos", False),
    "TypicalP": ("typical_p", 1.0),
}
SPELLING = {ours: theirs for theirs, (ours, _) in _SAMPLING.items()} | {
    "stop": "AntiPrompts",
    "input_ids": "Text",
    "messages": "Text",
    # The schema for `Json` is ours, so only the operator's tools can make a grammar fail.
    **dict.fromkeys(("tools", "json_schema", "ebnf"), "--daisi-tools"),
}
_MEDIA_FIELDS = (
    *("AudioInput", "AudioInputMimeType", "EnableTTS"),
    *("VoiceId", "ImagePrompt", "VideoPrompt"),
)
_JSON = bounded_schema({"type": ["object", "array"]})
_OPTIONAL_CALLS = ToolChoice(always_constrained=True)  # A `Tooling` message must be valid JSON.
_STEP_BY_STEP = "Reason step by step before you give your answer."
_FORMAT_HINTS = {"PlainText": None, "Json": "Answer in JSON.", "Markdown": "Answer in Markdown."}


@dataclass
class Turn:
    chat: PreparedChat
    question: Message
    question_tokens: int


def read_think_level(value: int, revision: Revision) -> str:
    level = name_of("ThinkLevel", value, revision.think_levels)
    if level in ("TreeOfThought", "Skilled"):
        raise invalid("ThinkLevel", f"cannot be {level} on this server")
    return level


async def measure(service: Service, text: str, field: str) -> int:
    """Counts a message's tokens. The context can shift between messages, but must hold each."""
    limit = service.pools.context_length
    if len(text) <= limit * service.tokenizer.longest_token_chars:
        tokens = len(await service.tokenize(text, field, add_special_tokens=False))
        if tokens < limit:
            return tokens
    raise invalid(field, f"does not fit in the maximum context length of {limit} tokens")


async def read_turn(
    send: Any, inference: Inference, revision: Revision, service: Service, toolbox: Toolbox
) -> Turn:
    for field in _MEDIA_FIELDS:
        if getattr(send, field):
            raise invalid(field, "is not supported, as this server reads and writes only text")
    if not send.Text:
        raise invalid("Text", "is empty")
    level = inference.think_level
    if send.HasField("ThinkLevel"):
        level = read_think_level(send.ThinkLevel, revision)
    output_format = name_of("OutputFormat", send.OutputFormat, OUTPUT_FORMATS)
    if output_format not in _FORMAT_HINTS:
        raise invalid("OutputFormat", f"cannot be {output_format} on this server")

    params = _read_sampling(send)
    if not isinstance(service.config, ModelConfig):
        _leave_defaults_to_engine(params)
    params.json_schema = _JSON if output_format == "Json" else None
    tools = _choose_tools(send, inference, level, toolbox)
    thinks = level == "ChainOfThought"
    paragraphs = (
        send.Text,
        _STEP_BY_STEP if thinks and "enable_thinking" not in service.chat.variables else None,
        _FORMAT_HINTS[output_format],
        send.ExampleOutput and f"Shape your answer like this example:\n{send.ExampleOutput}",
    )
    question = {"role": "user", "content": "\n\n".join(filter(None, paragraphs))}
    question_tokens = await measure(service, question["content"], "Text")
    choice = ToolChoice("required", parallel=False) if send.ToolName else _OPTIONAL_CALLS
    chat = ChatRequest(
        [*_history(inference), question],
        tools=tools,
        tool_choice=choice,
        template_variables={"enable_thinking": thinks},
        base=TokenizedGenerateReqInput(sampling_params=params, stream=True),
        clamp_length=True,
        spelling=dict(SPELLING),
    )
    return Turn(await prepare_chat(service, chat), question, question_tokens)


def _read_sampling(send: Any) -> SamplingParams:
    params = SamplingParams(
        stop=[text for text in send.AntiPrompts if text],
        skip_special_tokens=not send.DecodeSpecialTokens,
        temperature_last=True,
        **{
            ours: getattr(send, theirs) if send.HasField(theirs) else default
            for theirs, (ours, default) in _SAMPLING.items()
        },
    )
    # Daisi accepts values outside these ranges, so they are clamped. A NaN is refused later.
    params.temperature = max(params.temperature, 0.0)
    params.top_k = max(params.top_k, -1)
    params.top_p = min(max(params.top_p, 0.0), 1.0)
    params.typical_p = min(max(params.typical_p, 0.0), 1.0)
    params.min_p = min(max(params.min_p, 0.0), 1.0)
    params.min_keep = max(params.min_keep, 1)
    params.penalty_window = max(params.penalty_window or 0, 0)
    params.tokens_keep = max(params.tokens_keep or 0, -1)
    if send.MaxTokens < 0:
        params.max_new_tokens = None
    if params.seed is not None:
        params.seed %= 2**32
    return params


def _leave_defaults_to_engine(params: SamplingParams) -> None:
    """No other engine has Daisi's order of steps or its window, so their defaults give way.

    Daisi's clients send the defaults as values, so only a window of another size is refused.
    """
    params.temperature_last, params.penalize_newline = False, True
    if params.penalty_window == 0:
        params.repetition_penalty, params.frequency_penalty, params.presence_penalty = 1.0, 0.0, 0.0
    if params.penalty_window in (0, _SAMPLING["PenaltyCount"][1]):
        params.penalty_window = None


def _choose_tools(send: Any, inference: Inference, level: str, toolbox: Toolbox) -> list[Tool]:
    group = send.ToolGroup if send.HasField("ToolGroup") else None  # 0 is a group too
    if send.ToolName:
        return [toolbox.named(send.ToolName, group)]
    if group is not None:
        return toolbox.of_groups("ToolGroup", [group])
    return inference.tools or (toolbox.everything if level == "BasicWithTools" else [])


def _history(inference: Inference) -> list[Message]:
    messages = [] if inference.system is None else [{"role": "system", "content": inference.system}]
    for exchange in inference.history:
        messages += exchange.question, exchange.answer
    return messages
