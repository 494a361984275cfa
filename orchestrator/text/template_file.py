"""Reads and checks `--chat-template`, so that a bad one stops the start and not each request."""

from pathlib import Path

from orchestrator.text.chat import ChatFormat, Conversation
from orchestrator.text.chat_template import ChatTemplate
from wire_protocol.errors import RequestError, StartupError

_SAMPLE = "sample0x"


def read_template(file: str) -> str:
    if "{{" in file or "{%" in file:
        raise StartupError("Bad value for --chat-template. Put the template in a file.")
    try:
        text = Path(file).expanduser().read_text(encoding="utf-8-sig")
        variables = ChatTemplate(text, {}).variables
    except OSError as error:
        raise StartupError(f"Cannot read --chat-template {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"Cannot read --chat-template {file}: it is not UTF-8.") from error
    except StartupError as error:
        raise StartupError(f"Bad value for --chat-template. {error}") from error
    if "messages" not in variables:
        raise StartupError(
            f"Bad value for --chat-template. {file} is not a Jinja template that reads `messages`."
        )
    return text


def check_template(chat: ChatFormat) -> None:
    """Renders a sample chat. That needs the special tokens, which `read_template` lacks."""
    user, system = {"role": "user", "content": _SAMPLE}, {"role": "system", "content": "Be brief."}
    problem = "It leaves out the text of a user's message."
    for messages in ([user], [system, user]):  # A template may insist on a system message.
        try:
            if _SAMPLE in chat.render(Conversation(messages)):
                return
        except RequestError as error:
            problem = f"It cannot write a simple chat: {error.__cause__ or error}"
    raise StartupError(f"Bad value for --chat-template. {problem}")
