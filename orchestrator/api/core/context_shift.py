"""`tokens_keep`: lets a sequence outgrow the context, by forgetting its middle.

Workers know nothing of this. Each segment that fits is a request of its own, whose `output_ids` are
the generated tokens still in view, so penalties and grammars carry on as they do after a crash.
"""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from engine_core.sampling.grammar_state import PROMPT_TAIL
from engine_core.sampling.grammars import grammar_fields
from orchestrator.api.errors import invalid
from orchestrator.router.contract import Listener, Pools, RequestHandle, Route
from wire_protocol.config import limits
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, PromptReport, Token
from wire_protocol.request import TokenizedGenerateReqInput

# These inputs are tied to positions in the prompt, which a shift moves.
_POSITIONAL_INPUTS = (
    *("input_embeds", "multimodal_inputs", "input_ids_unpadded"),
    *("input_multi_ids", "input_extra_infos", "session_params"),
)
# A draw's noise depends on its position, and positions repeat, so each shift has a new seed.
_SEED_STRIDE = 0x9E3779B97F4A7C15


def refuse_unshiftable(request: TokenizedGenerateReqInput) -> None:
    if request.sampling_params.tokens_keep is not None:
        for field in _POSITIONAL_INPUTS:
            if getattr(request, field) is not None:
                raise invalid("tokens_keep", f"cannot be combined with {field}")


def normalize_shift(request: TokenizedGenerateReqInput, context_length: int, bos: list[int]) -> int:
    """Makes `tokens_keep` an exact count, and returns the most tokens the sequence may reach."""
    params, prompt = request.sampling_params, request.input_ids or []
    assert params.tokens_keep is not None
    if len(prompt) >= context_length:
        problem = "needs the whole prompt, which is over the maximum context length"
        if request.logprob_start_len != -1:
            raise invalid("logprob_start_len", problem)
        if request.return_hidden_states:
            raise invalid("return_hidden_states", problem)
    keep = len(prompt) if params.tokens_keep < 0 else params.tokens_keep
    keep += bool(bos) and prompt[:1] == bos[:1]
    # Keep from 1 token, the attention sink, to half the context, so a shift is worth its prefill.
    params.tokens_keep = max(min(keep, len(prompt), context_length // 2), 1)
    return len(prompt) + max(limits.MAX_SHIFTED_TOKENS, context_length)


@dataclass(slots=True)
class _Window:
    """The tokens of one choice that are still in the context."""

    prompt: list[int]
    output: list[int]
    forgotten: int = 0  # generated tokens that are no longer in `output`
    shifts: int = 0

    def drop(self, start: int, count: int) -> None:
        from_output = max(start + count - len(self.prompt), 0)
        self.prompt = self.prompt[:start] + self.prompt[start + count :]
        self.output = self.output[from_output:]
        self.forgotten += from_output
        self.shifts += 1


class ShiftingHandle:
    """A `RequestHandle` that joins each choice's segments into one sequence for its listener."""

    def __init__(
        self, pools: Pools, request: TokenizedGenerateReqInput, listener: Listener
    ) -> None:
        params = request.sampling_params
        self.listener = listener
        self._running = set(range(params.n))
        self._pools = pools
        self._request = request
        self._started = time.time()  # A client may have set `created_time`.
        self._keep = params.tokens_keep or 1
        self._limit = params.max_new_tokens or 0
        self._shift_tokens = max((pools.context_length - self._keep) // 2, 1)
        # A worker rebuilds these from the whole output, so none of it may be forgotten.
        self._needs_output = bool(grammar_fields(params)) or params.thinking_budget is not None

        first = _Window(request.input_ids or [], [])
        if (excess := len(first.prompt) + 1 - pools.context_length) > 0:
            # Dropping whole shifts lets a conversation's later turns find these pages cached.
            first.drop(self._keep, -(-excess // self._shift_tokens) * self._shift_tokens)
        handle = pools.submit(self._segment(first, params.seed or 0), _SegmentListener(self, None))
        self._windows = [_Window(first.prompt, []) for _ in range(params.n)]
        # Each choice has its current segment's handle, and its index in that request.
        self._handles: list[tuple[RequestHandle, int]] = [
            (handle, number) for number in range(params.n)
        ]

    def stop(self, choice: int) -> None:
        handle, number = self._handles[choice]
        handle.stop(number)
        self._end({choice})

    def cancel(self) -> None:
        for handle, _ in self._handles:
            handle.cancel()
        self._end(self._running)

    def route(self, choice: int) -> Route:
        handle, number = self._handles[choice]
        return handle.route(number)

    def advance(self, choice: int, token: Token | None, finish: Finish | None) -> None:
        window = self._windows[choice]
        if token is not None:
            window.output.append(token.id)
        if finish is Finish.LENGTH and (count := self._droppable(window)) > 0:
            window.drop(self._keep, count)
            try:
                self._resume(choice, window)
            except RequestError as error:
                self.fail(error)
                return
            finish = None
        self.listener.on_token(choice, token, finish)
        if finish:
            self._end({choice})

    def fail(self, error: RequestError) -> None:
        listener = self.listener
        self.cancel()
        listener.on_error(error)

    def _end(self, choices: set[int]) -> None:
        if self._running and self._running <= choices:
            del self.listener  # This breaks a cycle, since the listener holds this handle.
        self._running -= choices

    def _droppable(self, window: _Window) -> int:
        if window.forgotten + len(window.output) >= self._limit:
            return 0
        if self._needs_output:
            # The prompt's tail says whether the output begins inside a thinking block.
            return min(self._shift_tokens, len(window.prompt) - self._keep - PROMPT_TAIL)
        return self._shift_tokens

    def _resume(self, choice: int, window: _Window) -> None:
        seed = (self._request.sampling_params.seed or 0) + choice + window.shifts * _SEED_STRIDE
        request = self._segment(window, seed % 2**63)
        request.sampling_params.n, request.logprob_start_len = 1, -1
        request.created_time = self._started
        self._handles[choice] = self._pools.submit(request, _SegmentListener(self, choice)), 0

    def _segment(self, window: _Window, seed: int) -> TokenizedGenerateReqInput:
        params, room = self._request.sampling_params, self._pools.context_length
        params = replace(
            params,
            max_new_tokens=min(self._limit - window.forgotten, room - len(window.prompt)),
            min_new_tokens=max(params.min_new_tokens - window.forgotten, 0),
            seed=seed,
        )
        return replace(
            self._request,
            input_ids=window.prompt,
            output_ids=list(window.output),
            sampling_params=params,
        )


@dataclass(slots=True)
class _SegmentListener:
    """Listens to the first segment, which has every choice, or to a later one for `choice`."""

    whole: ShiftingHandle
    choice: int | None

    def on_prompt(self, report: PromptReport) -> None:
        if self.choice is None:
            self.whole.listener.on_prompt(report)

    def on_token(self, choice: int, token: Token | None, finish: Finish | None) -> None:
        self.whole.advance(choice if self.choice is None else self.choice, token, finish)

    def on_error(self, error: RequestError) -> None:
        self.whole.fail(error)
