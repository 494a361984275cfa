"""`twinpool status`, `drain` and `chat`. Each imports its own code, which keeps `--help` quick."""

from typing import Annotated

import typer

from wire_protocol.config.settings import ENV_PREFIX

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[
    str, typer.Option("--url", metavar="URL", envvar=ENV_PREFIX + "URL", help="The router.")
]
ApiKey = Annotated[
    str | None,
    typer.Option(
        metavar="TEXT",
        envvar=[ENV_PREFIX + "API_KEY", ENV_PREFIX + "ADMIN_KEY"],
        help="The bearer token.",
    ),
]


def status(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show a running router's workers and load. Exits with 1 unless it can take requests."""
    from orchestrator.cli.clients.connection import RouterClient
    from orchestrator.cli.clients.status import show_status

    if not show_status(RouterClient(url, api_key), as_json):
        raise typer.Exit(1)


def drain(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="As `twinpool status` names it.")],
    resume: Annotated[bool, typer.Option("--resume", help="Give it work again.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: Annotated[
        str | None,
        typer.Option(metavar="TEXT", envvar=ENV_PREFIX + "ADMIN_KEY", help="The bearer token."),
    ] = None,
    timeout: Annotated[
        int, typer.Option(metavar="S", min=1, max=10**6, help="How long to wait for it to empty.")
    ] = 600,
) -> None:
    """Give WORKER no more work, move its streams elsewhere, and wait until it is empty."""
    from urllib.parse import quote

    from orchestrator.cli.clients.connection import RouterClient, plain

    router = RouterClient(url, admin_key, "--admin-key", timeout)
    name = quote(worker, safe="", errors="replace")
    router.call(f"/workers/{name}/{'resume' if resume else 'drain'}", object, body={})
    print(plain(worker), "takes work again." if resume else "is empty, and takes no work.")


def chat(
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="[PROMPT]", help="Answer this and exit. Piped input does the same."),
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the first that is listed.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="By default, the server's choice.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The longest answer. By default, no limit.")
    ] = None,
) -> None:
    """Chat with a running router's model."""
    from orchestrator.cli.clients.chat import ANSWER_SECONDS, ChatSession, run_chat
    from orchestrator.cli.clients.connection import RouterClient

    given = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    options = {name: value for name, value in given.items() if value is not None}
    run_chat(
        ChatSession(RouterClient(url, api_key, timeout=ANSWER_SECONDS), system, options), prompt
    )
