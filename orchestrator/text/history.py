"""Rewrites the messages that a chat template would drop or refuse, and leaves the others alone."""

from collections.abc import Iterator
from operator import is_

from orchestrator.text.messages import Content, Message, as_parts, images_in, joined, turns
from orchestrator.text.template_traits import TemplateTraits
from wire_protocol.errors import RequestError


def fit_history(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    fitted = _fit_system(messages, traits)
    if any("tool_calls" in message for message in fitted):
        fitted = [each for turn in turns(fitted) for each in _fit_calls(turn, traits)]
    if traits.alternates:
        fitted = _alternating(fitted)
    # Images are matched to their markers by order.
    if traits.image_marker and not all(map(is_, images_in(messages), images_in(fitted))):
        problem = "messages have images in an order that this model's chat template cannot keep."
        raise RequestError(problem, "messages")
    return fitted


def shape_contents(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Gives each content as a string or as parts, whichever the template reads in its role."""
    if not traits.needs_parts and all(type(each["content"]) is str for each in messages):
        return [*map(traits.shape_calls, messages)]
    shaped = []
    for message in messages:
        role, content = message["role"], message["content"]
        if not isinstance(content, str) and role not in traits.takes_parts:
            if not traits.image_marker:
                problem = "messages have an image, and this model's chat template places none."
                raise RequestError(problem, "messages")
            content = "".join(part.get("text", traits.image_marker) for part in content)
        if role in traits.needs_parts:
            content = as_parts(content)
        shaped.append(message if content is message["content"] else message | {"content": content})
    return [*map(traits.shape_calls, shaped)]


def _paragraphs(*contents: Content) -> Content:
    return joined(filter(None, contents), "\n\n")


def _fit_system(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    is_lost = traits.drops_system or (
        traits.system_needs_user_last and messages[-1]["role"] != "user"
    )
    if not is_lost and not traits.one_system:
        return messages
    system = [message for message in messages if message["role"] == "system"]
    if not system:
        return messages
    text = _paragraphs(*(message["content"] for message in system))
    others = [message for message in messages if message["role"] != "system"]
    users = [at for at, message in enumerate(others) if message["role"] == "user"]
    if not is_lost or (traits.refuses_system and not users):
        return [system[0] | {"content": text}, *others]
    if not users:
        return [{"role": "user", "content": text}, *others]
    # A template that needs the user last writes the system's text in that last turn.
    at = users[0] if traits.drops_system else users[-1]
    others[at] = others[at] | {"content": _paragraphs(text, others[at]["content"])}
    return others


def _fit_calls(turn: list[Message], traits: TemplateTraits) -> Iterator[Message]:
    message, *results = turn
    if "tool_calls" not in message:
        yield from turn
        return
    if traits.needs_object_arguments:
        message = message | {"tool_calls": [*map(_with_object, message["tool_calls"])]}
    if traits.drops_text_of_calls and message["content"]:
        yield {"role": "assistant", "content": message["content"]}
        message = message | {"content": ""}
    yield from _call_by_call(message, results) if traits.one_call else [message, *results]


def _with_object(call: Message) -> Message:
    function = call["function"]
    if isinstance(function["arguments"], dict):
        return call
    return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}


def _call_by_call(message: Message, results: list[Message]) -> Iterator[Message]:
    """Gives each call its own message and results, for a template that takes only one call."""
    calls = message["tool_calls"]
    places = {call["id"]: place for place, call in enumerate(calls)}
    answers: list[list[Message]] = [[] for _ in calls]
    for order, result in enumerate(results):
        # Some clients give every call the same id, or results an id of their own.
        is_known = len(places) == len(calls) and result["tool_call_id"] in places
        place = places[result["tool_call_id"]] if is_known else min(order, len(calls) - 1)
        answers[place].append(result)
    for call, own_results in zip(calls, answers, strict=True):
        yield message | {"tool_calls": [call]}
        yield from own_results
        message = {"role": "assistant", "content": ""}


def _alternating(messages: list[Message]) -> list[Message]:
    """Merges or pads messages so that the user and assistant alternate, not counting calls."""
    fitted: list[Message | None] = []
    texts: dict[int, list[Content]] = {}  # of each turn that counts, by its place in `fitted`
    latest, latest_role = -1, None
    for message in messages:
        role = message["role"]
        if role in ("user", "assistant") and "tool_calls" not in message:
            earlier: list[Content] = []
            if role == latest_role == "user" and latest < len(fitted) - 1:
                fitted.append({"role": "assistant", "content": ""})
            elif role == latest_role:
                earlier, fitted[latest] = texts.pop(latest), None
            latest, latest_role = len(fitted), role
            earlier.append(message["content"])
            texts[latest] = earlier
        fitted.append(message)
    return [
        message | {"content": _paragraphs(*texts[at])} if len(texts.get(at, ())) > 1 else message
        for at, message in enumerate(fitted)
        if message
    ]
