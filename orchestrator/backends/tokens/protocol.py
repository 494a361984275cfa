"""What differs between engines in turning token ids into further token ids."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from engine_core.sampling.grammars import grammar_fields
from engine_core.sampling.penalties import is_penalized
from orchestrator.api.errors import invalid
from orchestrator.backends.proxy.upstream import Upstream
from orchestrator.backends.proxy.worker import HttpWorker
from orchestrator.router.policy.pins import Pins
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, Token
from wire_protocol.request import LogprobStage, SamplingParams, TokenizedGenerateReqInput

_BLANK = TokenizedGenerateReqInput(sampling_params=SamplingParams())
_NEVER_HONOURED = (
    *("typical_p", "min_keep", "thinking_budget", "return_hidden_states", "token_ids_logprob"),
    *("input_embeds", "input_multi_ids", "input_extra_infos"),
)
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_ADJUSTMENTS = ("logit_bias", "custom_logit_processor", "min_new_tokens", "prevent_eos")

# These are among the `foreign_fields` of both vLLM and SGLang.
OWN_FIELDS: dict[str, Any] = {
    "typical_p": 1,
    "min_keep": 1,
    "penalize_newline": True,
    **dict.fromkeys(("prevent_eos", "temperature_last"), False),
    **dict.fromkeys(("penalty_window", "tokens_keep", "thinking_budget", "structural_tag")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_grammar", "guided_choice")),
}


class TokenSink(Protocol):
    """Takes the output of a `TokenCall`. Any method may raise, or cancel the calling task."""

    def on_prefilled(self, cached_tokens: int | None, scored: Sequence[Token] = ()) -> None:
        """Comes before any token. If the count is None, a later call may give it."""

    def on_first_token(self, token: Token, finish: Finish | None) -> bool:
        """Offers the prefill worker's token, where decode will draw that position for itself.

        Returns True if the sample has ended with it.
        """

    def on_tokens(self, tokens: Sequence[Token], finish: Finish | None) -> None:
        """Takes decode's new tokens, from its first on. A token that stops them is included."""


@dataclass(frozen=True)
class TokenCall:
    """One sample on a pair of ranks, or on one rank if `prefill` is `decode`."""

    upstream: Upstream
    # It has one choice, no stop strings and no `output_ids`, and asks for at least one token. Its
    # `rid` is unique, `cache_salt` is always set, and `seed` is None unless the client gave one.
    request: TokenizedGenerateReqInput
    prefill: HttpWorker
    decode: HttpWorker
    dp_ranks: Pins
    sink: TokenSink


class TokenProtocol(ABC):
    # The dialects take these keys of a body, and the engine would ignore them. A request that
    # passes through may have each only with this value.
    foreign_fields: ClassVar[Mapping[str, Any]] = {}

    @abstractmethod
    def check_request(self, request: TokenizedGenerateReqInput) -> None:
        """Raises `unsupported` for any field that `generate` would not honour."""

    @abstractmethod
    async def generate(self, call: TokenCall) -> None:
        """Runs both legs to their end. If it raises or is cancelled, it leaves nothing held.

        `Refused` with a 4xx status ends the request. After any other `RequestError`, it is
        continued elsewhere.
        """

    def obstacle_to_continuing(self, request: TokenizedGenerateReqInput) -> str | None:
        """Names a field that would act differently if the tokens so far were part of the prompt."""
        stateful = ("frequency_penalty", "presence_penalty", "thinking_budget")
        fields = grammar_fields(request.sampling_params)
        return next(iter(fields + set_fields(request, (*stateful, "custom_logit_processor"))), None)


def unsupported(field: str) -> RequestError:
    return invalid(field, "is not supported by the engine of this server's workers")


def set_fields(request: TokenizedGenerateReqInput, names: Iterable[str]) -> list[str]:
    """Returns those fields, of the request or of its sampling, that are not at their defaults."""

    def value(holder: TokenizedGenerateReqInput, name: str) -> Any:
        return getattr(holder if hasattr(holder, name) else holder.sampling_params, name)

    return [name for name in names if value(request, name) != value(_BLANK, name)]


def refuse_set(request: TokenizedGenerateReqInput, names: Iterable[str]) -> None:
    for name in set_fields(request, names):
        raise unsupported(name)


def refuse_own_sampling(request: TokenizedGenerateReqInput) -> None:
    """Refuses what only Twinpool's own engine does, where it could change the answer."""
    params = request.sampling_params
    refuse_set(request, _NEVER_HONOURED)
    if set_fields(request, _PENALTIES):
        refuse_set(request, ("penalty_window", "penalize_newline"))
    if params.temperature not in (0, 1) and set_fields(request, ("top_p", "min_p")):
        refuse_set(request, ["temperature_last"])
    if params.prevent_eos and params.stop_token_ids:
        raise unsupported("prevent_eos")  # It is sent as a least length, which bans those too.


def refuse_logprobs_unlike(request: TokenizedGenerateReqInput, stage: LogprobStage) -> None:
    """Refuses logprobs that would differ from those at `stage`, which are the engine's."""
    params, stages = request.sampling_params, {stage, request.logprob_stage}
    if not request.return_logprob or len(stages) == 1:
        return
    is_changed = LogprobStage.RAW in stages and bool(grammar_fields(params))
    if LogprobStage.TEMPERED in stages:
        is_changed |= params.temperature not in (0, 1) or is_penalized(params)
        is_changed |= bool(set_fields(request, _ADJUSTMENTS))
    if is_changed:
        problem = "needs temperature 0 or 1, and no penalty, bias or grammar, on this engine"
        raise invalid("return_logprob", problem)
