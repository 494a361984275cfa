"""The fields and the header that SGLang's routers and clients add to a request of any dialect."""

from typing import Any

from aiohttp import web

from orchestrator.api.core.fields import Fields
from orchestrator.api.errors import invalid
from wire_protocol.request import BOOTSTRAP_FIELDS

# The bootstrap fields are ignored, since only this router chooses a room.
SGLANG_HARMLESS = ("log_metrics", "no_logs", *BOOTSTRAP_FIELDS)
SGLANG_NEUTRAL: dict[str, Any] = dict.fromkeys(
    ("background", "return_bytes", "return_entropy", "return_routed_experts"), False
)

RANK_HEADER = "X-Data-Parallel-Rank"


def take_rank(body: Fields, http: web.Request, spelling: dict[str, str]) -> int | None:
    """Returns the decode rank that the body or the header pins."""
    key = spelling["data_parallel_rank"] = body.spelling("data_parallel_rank", "routed_dp_rank")
    rank: int | None = body.take(key, int)
    if (header := http.headers.get(RANK_HEADER)) is None:
        return rank
    try:
        header_rank = int(header)
    except ValueError:
        raise invalid(RANK_HEADER, "must be an integer") from None
    if rank is None:
        spelling["data_parallel_rank"] = RANK_HEADER
    elif rank != header_rank:
        raise invalid(key, f"disagrees with the {RANK_HEADER} header")
    return header_rank
