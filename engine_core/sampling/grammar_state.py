"""The part of a sequence's sampling state that needs the tokenizer or a plug-in, so may be slow."""

from engine_core.sampling.grammars import GrammarCompiler, grammar_fields
from engine_core.sampling.penalties import is_penalized
from engine_core.sampling.processors import Processor, build_processor
from engine_core.sampling.thinking import start_thinking
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

# This many tokens of the prompt's end show whether the chat template opened a thinking block.
PROMPT_TAIL = 8


def needs_grammar_state(request: TokenizedGenerateReqInput) -> bool:
    params = request.sampling_params
    return needs_masks(params) or _spares_newline(params) or bool(request.custom_logit_processor)


def needs_masks(params: SamplingParams) -> bool:
    return params.thinking_budget is not None or bool(grammar_fields(params))


def _spares_newline(params: SamplingParams) -> bool:
    return not params.penalize_newline and is_penalized(params)


class GrammarState:
    """Building one checks the request, and raises `RequestError` if it cannot be honoured."""

    def __init__(
        self,
        request: TokenizedGenerateReqInput,
        prompt_tail: list[int],
        vocabulary: Vocabulary,
        compiler: GrammarCompiler,
    ) -> None:
        params = request.sampling_params
        self.bitmask: bytes | None = None  # This masks the next token. None allows any.
        self.must_end = False  # This is set when the grammar allows nothing but EOS.
        self.unpenalized_token = vocabulary.encode("\n")[-1] if _spares_newline(params) else None
        self.processor: Processor | None = None
        if name := request.custom_logit_processor:
            self.processor = build_processor(name, params.custom_params or {}, vocabulary)

        self._vocabulary = vocabulary
        self._eos_only = vocabulary.bitmask(vocabulary.eos_token_ids)
        self._grammar = compiler.start(params)
        self._budget = params.thinking_budget
        self._thinking = start_thinking(vocabulary, prompt_tail) if needs_masks(params) else None
        # Thinking that the prompt opened is not the answer, so the grammar starts after it.
        self._grammar_waits = self._thinking is not None and self._thinking.inside
        if self._budget is not None and self._thinking is None:
            message = "thinking_budget needs a model with thinking tokens, such as <think>."
            raise RequestError(message, "thinking_budget")
        if self._budget is not None and self._budget < 0:
            raise RequestError("thinking_budget cannot be negative.", "thinking_budget")

    def advance(self, tokens: list[int]) -> "GrammarState":
        """Takes in newly generated tokens, and works out what may follow them."""
        for token in tokens:
            if self._grammar and not self._grammar_waits:
                self._grammar.consume(token)
            if self._thinking:
                self._thinking.consume(token)
                self._grammar_waits &= self._thinking.inside
        self.bitmask = self._apply_budget(self._grammar_mask())
        self.must_end = self.bitmask == self._eos_only
        return self

    def _grammar_mask(self) -> bytes | None:
        if self._grammar is None:
            return None
        if self._grammar_waits:
            return self._vocabulary.bitmask(self._vocabulary.eos_token_ids, allowed=False)
        return self._grammar.bitmask()

    def _apply_budget(self, mask: bytes | None) -> bytes | None:
        thinking, budget = self._thinking, self._budget
        if budget is None or thinking is None or not thinking.inside or thinking.spent < budget:
            return mask
        byte, bit = divmod(thinking.end_token, 8)
        if mask is not None and not mask[byte] >> bit & 1:
            return mask  # The grammar's own thinking block cannot close here.
        return self._vocabulary.bitmask([thinking.end_token])
