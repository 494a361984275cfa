"""Writes what the frontend reads."""

from collections.abc import Sequence
from typing import Any

from orchestrator.api.core.generation import Ending, Generation
from wire_protocol.errors import RequestError
from wire_protocol.outputs import PromptReport, Token
from wire_protocol.request import Message, SamplingParams, TokenizedGenerateReqInput

ENGINE_INDEX = 0
ENGINE_DEAD = b"ENGINE_CORE_DEAD"
FINISH_DETAIL_KEYS = ("type", "matched", "length", "message", "status_code", "err_type")

_UNKNOWN_ERROR = 522  # the wire's code for any abort but a failed transfer or a NaN
_ASKS_NOTHING = TokenizedGenerateReqInput(sampling_params=SamplingParams())
_NO_PROMPT = PromptReport("", cached_tokens=0)


class BatchTokenIDOutSlim(Message, kw_only=True):
    """One step's output. Each list has an entry for each request, or is empty."""

    rids: list[str] = []
    output_ids: list[list[int]] = []
    finished_reasons: list[str] = []
    prompt_tokens: list[int] = []
    completion_tokens: list[int] = []
    cached_tokens: list[int] = []
    output_token_logprobs_val: list[list[float | None]] = []
    output_token_logprobs_idx: list[list[int]] = []
    engine_index: int = ENGINE_INDEX
    num_running: int = 0
    num_waiting: int = 0
    kv_active_pages: int = 0
    kv_total_pages: int = 0
    finish_reason_details: list[dict[str, Any] | None] = []
    spec_verify_ct: list[int] = []
    accept_draft_tokens: list[float | None] = []
    input_token_logprobs_val: list[list[float | None]] = []
    input_token_logprobs_idx: list[list[int]] = []
    input_top_logprobs_val: list[list[list[float] | None]] = []
    input_top_logprobs_idx: list[list[list[int] | None]] = []
    output_top_logprobs_val: list[list[list[float] | None]] = []
    output_top_logprobs_idx: list[list[list[int] | None]] = []

    # Twinpool's own, which a frontend that does not know them skips.
    input_token_ids_logprobs_val: list[list[list[float] | None]] = []
    output_token_ids_logprobs_val: list[list[list[float] | None]] = []
    input_hidden_states: list[list[list[float]]] = []
    output_hidden_states: list[list[list[float]]] = []


class RowWriter:
    """Writes one request's rows, and remembers how much the frontend has been sent."""

    def __init__(self, rid: str) -> None:
        self.rid = rid
        self.generation: Generation | None = None  # None until it starts
        self.error: RequestError | None = None
        self._sent_tokens = 0
        self._sent_prompt = False

    @property
    def tokens(self) -> list[Token]:
        return self.generation.choices[0].tokens if self.generation else []

    def report(self, batch: BatchTokenIDOutSlim) -> None:
        """Adds a row with what is new."""
        generation, detail = self.generation, self._finish_detail()
        new, self._sent_tokens = self.tokens[self._sent_tokens :], len(self.tokens)
        batch.rids.append(self.rid)
        batch.output_ids.append([token.id for token in new])
        batch.finished_reasons.append(detail["type"] if detail else "")
        batch.finish_reason_details.append(detail)
        batch.prompt_tokens.append(generation.prompt_tokens if generation else 0)
        batch.completion_tokens.append(self._sent_tokens)
        batch.cached_tokens.append(generation.prompt.cached_tokens if generation else 0)

        request = generation.request if generation else _ASKS_NOTHING
        prompt = generation.prompt if generation and not self._sent_prompt else _NO_PROMPT
        self._sent_prompt = True
        _add_logprobs(batch, request, prompt.scored, new)
        batch.input_hidden_states.append(prompt.hidden)
        batch.output_hidden_states.append([token.hidden for token in new if token.hidden])

    def _finish_detail(self) -> dict[str, Any] | None:
        if self.error:
            reason = {"type": Ending.ABORT, "message": self.error.message}
            return reason | {"status_code": self.error.status, "err_type": _UNKNOWN_ERROR}
        if not self.generation or not (choice := self.generation.choices[0]).ending:
            return None
        detail = self.generation.finish_reason(choice)
        return detail | {"err_type": _UNKNOWN_ERROR} if choice.ending is Ending.ABORT else detail


def _add_logprobs(
    batch: BatchTokenIDOutSlim,
    request: TokenizedGenerateReqInput,
    prompt: Sequence[Token],
    output: Sequence[Token],
) -> None:
    def sides_if(asked: object) -> tuple[Sequence[Token], Sequence[Token]]:
        return (prompt, output) if asked else ((), ())

    given, made = sides_if(request.return_logprob)
    batch.input_token_logprobs_val.append([token.logprob for token in given])
    batch.input_token_logprobs_idx.append([token.id for token in given])
    batch.output_token_logprobs_val.append([token.logprob for token in made])
    batch.output_token_logprobs_idx.append([token.id for token in made])

    given, made = sides_if(request.top_logprobs_num)
    batch.input_top_logprobs_val.append(_top_logprobs(given))
    batch.input_top_logprobs_idx.append(_top_ids(given))
    batch.output_top_logprobs_val.append(_top_logprobs(made))
    batch.output_top_logprobs_idx.append(_top_ids(made))

    given, made = sides_if(request.token_ids_logprob)
    batch.input_token_ids_logprobs_val.append([token.probed for token in given])
    batch.output_token_ids_logprobs_val.append([token.probed for token in made])


def _top_logprobs(tokens: Sequence[Token]) -> list[list[float] | None]:
    return [[logprob for _, logprob in token.top] if token.top else None for token in tokens]


def _top_ids(tokens: Sequence[Token]) -> list[list[int] | None]:
    return [[id for id, _ in token.top] if token.top else None for token in tokens]
