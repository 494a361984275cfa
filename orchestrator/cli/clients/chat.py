"""`twinpool chat`: one streamed answer, or a conversation on a terminal."""

import contextlib
import sys
from typing import Any

import aiohttp

from orchestrator.cli.clients.connection import RouterClient, plain
from orchestrator.tools.bench.client import Models, read_chunks
from wire_protocol.errors import StartupError

ANSWER_SECONDS = 3600
HELP = "/clear starts afresh, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


class ChatSession:
    def __init__(self, router: RouterClient, system: str | None, options: dict[str, Any]) -> None:
        self._router = router
        self._options = options
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        if "model" not in options:
            if not (models := router.call("/v1/models", Models).data):
                raise StartupError(f"{router.url} lists no model. Name one with --model.")
            options["model"] = models[0].id
        self.model: str = options["model"]

    def clear(self) -> None:
        self._messages = self._opening

    def ask(self, prompt: str) -> None:
        """Prints the answer as it comes. A turn that does not finish is forgotten."""
        messages = [*self._messages, {"role": "user", "content": prompt}]
        body = self._options | {"messages": messages, "stream": True}
        answer = self._router.read("/v1/chat/completions", _print_answer, body)
        self._messages = [*messages, {"role": "assistant", "content": answer}]


async def _print_answer(response: aiohttp.ClientResponse) -> str:
    """Prints and returns the answer. Reasoning goes to standard error, so that pipes skip it."""
    pieces: list[str] = []
    try:
        async for chunk in read_chunks(response):
            for delta in (choice.delta for choice in chunk.choices or () if choice.delta):
                thought = delta.reasoning_content or delta.reasoning or ""
                print(plain(thought), end="", file=sys.stderr, flush=True)
                pieces.append(delta.content or "")
                print(plain(pieces[-1]), end="", flush=True)
    finally:
        print()
    return "".join(pieces)


def run_chat(session: ChatSession, prompt: str | None) -> None:
    if prompt is None and sys.stdin.isatty():
        _converse(session)
        return
    if prompt is None:
        prompt = sys.stdin.buffer.read().decode(errors="replace").strip()
    if not prompt:
        raise StartupError('The prompt is empty. Give one, as in: twinpool chat "Hello"')
    session.ask(prompt)


def _converse(session: ChatSession) -> None:
    import readline  # noqa: F401  (gives `input` its editing and history)

    print(f"Chatting with {plain(session.model)}. {HELP}")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input("\n> ").strip()) != "/exit":
            if line == "/clear":
                session.clear()
            elif line:
                try:
                    session.ask(line)
                except KeyboardInterrupt:
                    pass
                except StartupError as error:
                    print("twinpool:", error, file=sys.stderr)
    print()
