"""Compiles a request's grammar with llguidance, and follows a sequence through it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import msgspec
from llguidance import LLMatcher, LLParserLimits, grammar_from

from engine_core.sampling.grammar_text import bounded_schema, ebnf_to_lark, loosened_forms
from engine_core.sampling.structural_tags import structural_tag_grammar
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.config.limits import MAX_SCHEMA_BYTES
from wire_protocol.errors import RequestError
from wire_protocol.request import SamplingParams

CACHED_GRAMMARS = 64

_GRAMMAR_FIELDS = ("json_schema", "regex", "ebnf", "structural_tag")
_MAX_ERROR_LENGTH = 500
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance recurses along chains of rules and of $refs, and an overflow would kill the process.
_STACK_BYTES = 2**23
_STACK_BYTES_PER_CHARACTER = 2**12
_setting_stack_size = threading.Lock()


def grammar_fields(params: SamplingParams) -> list[str]:
    return [field for field in _GRAMMAR_FIELDS if getattr(params, field) is not None]


class Grammar:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher, field: str, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._field = field
        self._vocabulary = vocabulary

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._field, self._vocabulary)

    def consume(self, token: int) -> None:
        matcher, tokenizer = self._matcher, self._vocabulary.tokenizer
        if matcher.is_stopped():
            return  # With `ignore_eos`, the sequence goes on drawing EOS.
        if tokenizer.is_special_token(token) and not matcher.validate_tokens([token]):
            # llguidance offers a special token where a literal spells it, yet takes only the text.
            matcher.consume_tokens(tokenizer.greedy_tokenize(tokenizer.decode_str([token])))
        else:
            matcher.consume_token(token)

    def bitmask(self) -> bytes:
        """Returns a set bit for each token that may come next. A finished grammar allows EOS."""
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _refusal(self._field, self._matcher.get_error())
        whole, bits = divmod(self._vocabulary.size, 8)
        return mask[:whole] + (bytes([mask[whole] % 2**bits]) if bits else b"")


class GrammarCompiler:
    """Compiles requests' grammars. Threads may share one compiler."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile_on_deep_stack)

    def start(self, params: SamplingParams) -> Grammar | None:
        match grammar_fields(params):
            case []:
                return None
            case [field]:
                return self._compiled(field, getattr(params, field)).copy()
            case fields:
                raise RequestError(f"Give only one of {' and '.join(fields)}.", fields[-1])

    def _compile_on_deep_stack(self, field: str, text: str) -> Grammar:
        if len(text) > MAX_SCHEMA_BYTES:
            raise _refusal(field, f"it is longer than {MAX_SCHEMA_BYTES:,} characters")
        if not self._vocabulary.eos_token_ids:
            raise _refusal(field, "this model has no end-of-sequence token to finish with")
        with ThreadPoolExecutor(1, "grammar-compile") as thread:
            with _setting_stack_size:
                usual = threading.stack_size(_STACK_BYTES + _STACK_BYTES_PER_CHARACTER * len(text))
                try:
                    compiled = thread.submit(self._compile, field, text)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, field: str, text: str) -> Grammar:
        refusals = []
        for form in loosened_forms(field, text):
            try:
                return self._compile_exactly(field, form)
            except RequestError as refusal:
                refusals.append(refusal)
        raise refusals[-1]  # The last refusal is not about anything that leniency gives up.

    def _compile_exactly(self, field: str, text: str) -> Grammar:
        try:
            definition = self._translate(field, text)
        except (ValueError, RecursionError) as error:
            raise _refusal(field, str(error)) from error
        matcher = LLMatcher(self._vocabulary.tokenizer, definition, log_level=0, limits=_LIMITS)
        grammar = Grammar(matcher, field, self._vocabulary)
        grammar.bitmask()  # This raises for a bad grammar, and warms the lexer for copies.
        return grammar

    def _translate(self, field: str, text: str) -> str:
        if field == "json_schema":
            return LLMatcher.grammar_from_json_schema(bounded_schema(msgspec.json.decode(text)))
        if field == "structural_tag":
            return structural_tag_grammar(text, self._vocabulary)
        if field == "ebnf":
            return grammar_from("lark", ebnf_to_lark(text))
        return grammar_from("regex", text)


def _refusal(field: str, reason: str) -> RequestError:
    reason = reason.replace("<non-verbose/>", "").strip()[:_MAX_ERROR_LENGTH]
    return RequestError(f"Cannot follow {field}: {reason}", field)
