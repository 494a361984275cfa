"""A small model that drafts the next tokens, with the noise that will draw the real ones."""

from engine_core.batch import Batch, Sequence, Span
from engine_core.runner.engine import Engine
from engine_core.runner.isolation import run_isolated
from engine_core.runner.model_runner import Runner
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput


class DraftModel:
    """The draft model ignores grammars, penalties and images. A wrong draft costs only time."""

    def __init__(
        self, engine: Engine, target_vocab_size: int, threads: int, target_groups: int = 1
    ) -> None:
        self._target_groups, self._groups = target_groups, len(engine.pool.groups)
        self.runner = Runner(engine, threads)
        self._max_positions = engine.config.max_positions
        # Models with one tokenizer may pad their vocabularies to different sizes.
        self._last_token = min(engine.config.vocab_size, target_vocab_size) - 1

    def propose(self, batch: Batch, threads: int) -> None:
        """Fills in the draft of each span that asks for one."""
        self.runner.threads = threads
        steps = {}
        for span in batch.spans:
            if span.ask and span.end + span.ask.tokens > self._max_positions:
                span.declined = True
            elif span.ask:
                steps[self._first_step(span)] = span
        while steps:
            results = run_isolated(self.runner, Batch([*steps]))
            following = {}
            for (step, span), result in zip(steps.items(), results, strict=True):
                span.declined = result.error is not None
                if not result.drawn:
                    continue
                span.draft.append(min(result.drawn[0].id, self._last_token))
                step.sequence.tokens.append(span.draft[-1])
                if span.ask and len(span.draft) < span.ask.tokens:
                    following[Span(step.sequence, step.end, step.end + 1, draws=1)] = span
            steps = following

    def _first_step(self, span: Span) -> Span:
        assert span.ask
        sequence, (start, end, count) = span.sequence, span.ask
        asked = sequence.request.sampling_params
        params = SamplingParams(
            max_new_tokens=sequence.generated + count,
            seed=asked.seed,
            temperature=asked.temperature,
            top_k=asked.top_k,
            top_p=asked.top_p,
            min_p=asked.min_p,
        )
        tokens = sequence.tokens.copy()
        tokens[start:end] = [min(token, self._last_token) for token in tokens[start:end]]
        request = TokenizedGenerateReqInput(rid=sequence.request.rid, sampling_params=params)
        twin = Sequence(
            request, tokens, sequence.prompt_length, sequence.choice, self._pages(sequence)
        )
        return Span(twin, start, end, draws=min(count, 1))

    def _pages(self, sequence: Sequence) -> list[int]:
        """Numbers its pages after those of the target's first cache group, which never slides."""
        if (groups := self._groups) == self._target_groups == 1:
            return sequence.pages
        firsts = sequence.pages[:: self._target_groups]
        return [page * groups + group for page in firsts for group in range(groups)]
