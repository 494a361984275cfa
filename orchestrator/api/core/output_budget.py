"""Bounds the logprobs and hidden states that the router holds for one reply's output."""

from wire_protocol.config import limits
from wire_protocol.errors import RequestError
from wire_protocol.request import TokenizedGenerateReqInput


class OutputBudget:
    """One budget is shared by all the prompts and choices of a reply."""

    def __init__(self, hidden_size: int) -> None:
        self._hidden_size = hidden_size
        self._logprobs = self._hidden_values = 0

    @staticmethod
    def applies_to(request: TokenizedGenerateReqInput) -> bool:
        return request.return_logprob or request.return_hidden_states

    def spend(self, request: TokenizedGenerateReqInput) -> RequestError | None:
        """Counts one output token. Returns the error that ends the reply, if that is too many."""
        self._logprobs += request.top_logprobs_num + len(request.token_ids_logprob or ())
        self._hidden_values += self._hidden_size if request.return_hidden_states else 0
        most = limits.MAX_STREAMED_LOGPROBS if request.stream else limits.MAX_OUTPUT_LOGPROBS
        if self._logprobs > most:
            advice = "" if request.stream else ", or stream it"
            return RequestError(
                f"The reply has passed its limit of {most} top and listed logprobs. "
                f"Ask for fewer of them, fewer choices or fewer tokens{advice}."
            )
        if self._hidden_values > (most := limits.MAX_OUTPUT_HIDDEN_VALUES):
            problem = f"return_hidden_states has passed its limit of {most} values in one reply."
            return RequestError(problem, "return_hidden_states")
        return None
