"""Runs `vllm serve`, with every HTTP route closed to anyone but the router.

vLLM's own key guards only paths such as /v1, and leaves /invocations, which generates, open.
"""

import hmac
import os
from typing import Any


class RouterOnly:
    """ASGI middleware that asks for the key everywhere, and adds a deeper health check."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":
            given = dict(scope["headers"]).get(b"authorization", b"")
            if not hmac.compare_digest(given, self._expected):
                await _refuse(scope, send)
                return
            if (scope["path"], scope["query_string"]) == ("/health", b"engine_core"):
                # /health alone passes while an engine core is frozen. This is the cheapest
                # question that every core answers itself, between two steps.
                await scope["app"].state.engine_client.is_sleeping()
        await self._app(scope, receive, send)


async def _refuse(scope: dict[str, Any], send: Any) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    else:
        await send({"type": "http.response.start", "status": 401})
        await send({"type": "http.response.body"})


def main() -> None:
    # The `vllm` command itself fails in builds whose distribution has another name.
    from vllm import envs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    parser, serve = FlexibleArgumentParser(prog="vllm"), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args()
    if not envs.VLLM_USE_RUST_FRONTEND:  # That frontend refuses any middleware.
        arguments.middleware = [*arguments.middleware, "__main__.RouterOnly"]
    configure_logging_from_args(arguments)
    serve.validate(arguments)
    serve.cmd(arguments)


if __name__ == "__main__":
    main()
