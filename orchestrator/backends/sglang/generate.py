"""Spells a tokenized request as a body of SGLang's `/generate`, and reads the tokens back."""

from collections.abc import Collection, Iterator
from typing import Any

from llguidance.gbnf_to_lark import is_lark_syntax

from engine_core.sampling.grammars import grammar_fields
from orchestrator.api.errors import invalid
from orchestrator.backends.proxy.upstream import Json
from orchestrator.backends.sglang.server_info import ServerInfo
from orchestrator.backends.tokens.protocol import (
    OWN_FIELDS,
    TokenCall,
    refuse_logprobs_unlike,
    refuse_own_sampling,
    refuse_set,
    set_fields,
)
from wire_protocol.errors import RequestError
from wire_protocol.outputs import IMPOSSIBLE, Finish, Token
from wire_protocol.request import LogprobStage, TokenizedGenerateReqInput

FOREIGN_FIELDS: dict[str, Any] = {
    **OWN_FIELDS,
    **dict.fromkeys(("structured_outputs", "allowed_token_ids", "prompt_logprobs")),
    "bad_words": [],
    "include_stop_str_in_output": False,
    "add_generation_prompt": True,
}
_SAME_NAMES = (
    *("max_new_tokens", "temperature", "top_p", "min_p", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_FINISHES = {"stop": Finish.STOP, "length": Finish.LENGTH}


def check_request(request: TokenizedGenerateReqInput, workers: Collection[ServerInfo]) -> None:
    refuse_own_sampling(request)
    refuse_set(request, ["custom_logit_processor"])  # SGLang's are pickled code, and ours names.
    refuse_logprobs_unlike(request, LogprobStage.TEMPERED)
    if any(worker.enable_priority_scheduling for worker in workers):
        refuse_set(request, ["priority"])  # The worker's own flags say which end goes first.
    grammar = request.sampling_params.ebnf
    takes_lark = all(worker.grammar_backend == "llguidance" for worker in workers)
    if grammar and not takes_lark and is_lark_syntax(grammar):
        raise invalid("ebnf", "needs SGLang workers with --grammar-backend llguidance")


def generate_body(request: TokenizedGenerateReqInput) -> Json:
    """Every sampling field is given, as a worker may have defaults of its own."""
    params = request.sampling_params
    most = params.max_new_tokens or 0
    given = (*_SAME_NAMES, *set_fields(request, ("stop_token_ids", "logit_bias")))
    sampling = {name: getattr(params, name) for name in (*given, *grammar_fields(params))} | {
        "min_new_tokens": most if params.prevent_eos else min(params.min_new_tokens, most),
        "top_k": params.top_k if params.top_k > 0 else -1,
        "sampling_seed": params.seed,
    }
    body: Json = {
        # A rid begins with the client's own text, and SGLang drops one that looks like its probe.
        "rid": f"twinpool-{request.rid}",
        "input_ids": request.input_ids,
        "sampling_params": sampling,
        "stream": True,
        # Older releases know only the second of these, and ignore the first.
        "cache_salt": request.cache_salt,
        "extra_key": request.cache_salt,
    }
    if request.return_logprob:
        scoring = ("return_logprob", "top_logprobs_num", "logprob_start_len")
        body |= {name: getattr(request, name) for name in scoring}
    return body


class TokenReader:
    """Hands a call's sink what the workers answer."""

    def __init__(self, call: TokenCall) -> None:
        self._request, self._sink = call.request, call.sink
        self._is_prefilled = False
        self._count = 0
        self.is_finished = False

    @property
    def scores_prompt(self) -> bool:
        return self._request.return_logprob and self._request.logprob_start_len >= 0

    def on_prefilled(self, answer: Json) -> None:
        """Either leg's answer has the count of cached tokens, so the earlier one is taken."""
        if not self._is_prefilled:
            self._is_prefilled, meta = True, answer["meta_info"]
            scored = list(_scored(meta, "input")) if self.scores_prompt else []
            self._sink.on_prefilled(meta.get("cached_tokens"), scored)

    def receive(self, event: Json) -> None:
        """An event ends with its new tokens, whether or not it repeats the earlier ones."""
        self.on_prefilled(event)
        meta = event["meta_info"]
        new, self._count = meta["completion_tokens"] - self._count, meta["completion_tokens"]
        if not new:
            return
        if self._request.return_logprob:
            tokens = list(_scored(meta, "output", -new))
        else:
            tokens = [Token(token) for token in event["output_ids"][-new:]]
        if len(tokens) != new:
            raise RequestError("the engine left tokens out of its stream", status=502)
        finish = _FINISHES.get((meta.get("finish_reason") or {}).get("type", ""))
        stops = self._request.sampling_params.stop_token_ids or ()
        for place, token in enumerate(tokens, 1):
            if token.id in stops:  # Under `ignore_eos`, SGLang goes on past these too.
                tokens, finish = tokens[:place], Finish.STOP
                break
        self.is_finished = finish is not None
        self._sink.on_tokens(tokens, finish)


def _scored(meta: Json, side: str, start: int = 0) -> Iterator[Token]:
    """Each score is a logprob, an id and a text. SGLang writes -inf as null."""
    own, tops = ((meta.get(f"{side}_{kind}_logprobs") or [])[start:] for kind in ("token", "top"))
    for place, (logprob, token, _) in enumerate(own):
        if logprob is None and side == "input" and not place:  # Nothing precedes this token.
            yield Token(token)
            continue
        top = [(id, _finite(score)) for score, id, _ in (tops and tops[place]) or ()]
        yield Token(token, _finite(logprob), top or None)


def _finite(logprob: float | None) -> float:
    return IMPOSSIBLE if logprob is None else logprob
