"""The service that every dialect calls to validate, tokenize, start and abort requests."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine_core.config.model import ModelConfig
from engine_core.sampling.checks import SamplingChecks
from orchestrator import tenants
from orchestrator.api.core import validation
from orchestrator.api.core.context_shift import ShiftingHandle, normalize_shift, refuse_unshiftable
from orchestrator.api.core.generation import Generation, Sink
from orchestrator.api.core.other_model import OtherEngineModel
from orchestrator.api.core.output_budget import OutputBudget
from orchestrator.api.core.sessions import Sessions
from orchestrator.api.errors import check_size, check_token_ids, invalid
from orchestrator.api.multimodal.model_inputs import ModelInputs
from orchestrator.observability import request_ids
from orchestrator.router.contract import Pools
from orchestrator.text.chat import ChatFormat
from orchestrator.text.chat_template import read_settings
from orchestrator.text.tokenizer import Tokenizer
from wire_protocol.config import limits
from wire_protocol.errors import RequestError
from wire_protocol.request import ROUTER_FIELDS, TokenizedGenerateReqInput

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


class Service:
    def __init__(
        self,
        pools: Pools,
        folder: Path,
        config: ModelConfig | OtherEngineModel,
        model_name: str,
        image_hosts: Sequence[str] = (),
        aliases: Sequence[str] = (),
        chat_template: str | None = None,
    ) -> None:
        self.pools = pools
        self.config = config
        self.model_name = model_name
        self.model_names = (model_name, *aliases)  # Each is accepted, and the first is reported.
        self.tokenizer = Tokenizer(folder)
        self.chat_template = chat_template  # the text that replaces the model's own
        self.chat = ChatFormat(folder, config.vision is not None, self.tokenizer, chat_template)
        self.sessions = Sessions()
        self.abort_in_fronts: Callable[[str | None], Awaitable[int]] | None = None  # in a hub
        suggested = read_settings(folder / "generation_config.json")
        # These are the `SamplingParams` that the model's makers suggest.
        self.sampling_defaults: dict[str, Any] = {
            name: suggested[name] for name in _MODEL_DEFAULTS if suggested.get(name) is not None
        }
        self._checks = SamplingChecks(folder, config.vocab_size, config.eos_token_ids)
        self._special_ids_but = cache(self.tokenizer.special_ids_but)
        self._running: set[Generation] = set()
        self.inputs = ModelInputs(
            config, self.tokenizer, image_hosts, lambda: (run.request for run in self._running)
        )

    def check_model(self, name: str | None) -> None:
        if name is not None and name not in self.model_names:
            problem = f"model {name[:200]!r} does not exist. This server has {self.model_name!r}."
            raise RequestError(problem, "model", 404)

    async def tokenize(self, text: str, field: str, add_special_tokens: bool = True) -> list[int]:
        check_size(field, len(text), limits.MAX_TEXT_CHARS, "characters")
        return await self.tokenizer.encode(text, add_special_tokens)

    async def prepare(
        self,
        raw: TokenizedGenerateReqInput,
        *,
        clamp_length: bool = True,
        add_special_tokens: bool = True,
    ) -> TokenizedGenerateReqInput:
        """Returns a validated, normalized copy that `start` takes, or raises `RequestError`.

        The prompt is `input_embeds`, `input_ids` or `input_text`. A `max_new_tokens` that overruns
        the context is lowered if `clamp_length`, and otherwise refused.
        """
        request = _without_router_fields(raw)
        if request.validation_error:
            request.sampling_params.n, request.sampling_params.stop = 1, None
            return request
        refuse_unshiftable(request)
        params = request.sampling_params
        validation.normalize_sampling(params, self.config.vocab_size)
        validation.normalize_options(request, self.config.vocab_size)

        history = self.sessions.context(request)
        await self._resolve_prompt(request, add_special_tokens and not history)
        if history:
            request.input_ids = history + (request.input_ids or [])
        longest = self.pools.context_length
        if params.tokens_keep is not None:
            longest = normalize_shift(request, longest, bos=await self.tokenizer.encode(""))
        validation.fit_to_context(request, longest, clamp_length)
        await self.inputs.normalize(request)
        check_token_ids("input_ids", request.input_ids or (), self.config.vocab_size)

        if self._checks.is_needed(request):
            await self._checks.check(request)
        self.pools.check(request)
        return request

    async def prepare_batch(
        self, batch: Sequence[TokenizedGenerateReqInput], **options: bool
    ) -> list[TokenizedGenerateReqInput]:
        """Prepares every request first, so that one bad prompt stops the batch before it runs."""
        prepared: list[TokenizedGenerateReqInput] = []
        choices = 0
        for raw in batch:
            if prepared:  # Short prompts are tokenized on the loop, so give the streams a turn.
                await asyncio.sleep(0)
            prepared.append(await self.prepare(raw, **options))
            choices += prepared[-1].sampling_params.n
            if choices > limits.MAX_BATCH_CHOICES:
                raise invalid("n", f"times the prompts is over {limits.MAX_BATCH_CHOICES} choices")
        return prepared

    def start(
        self,
        batch: Sequence[TokenizedGenerateReqInput],
        sink: Sink,
        shown_markers: Collection[str] = (),
    ) -> list[Generation]:
        """Starts all of a prepared batch or none. The caller cancels them when its client leaves.

        Special tokens among `shown_markers` appear in the text despite `skip_special_tokens`.
        """
        validation.check_reply_size(batch, self.config.hidden_size)
        special_ids = self._special_ids_but(tuple(shown_markers))
        generations: list[Generation] = []
        budget = OutputBudget(self.config.hidden_size)
        index, batch_id = 0, secrets.randbits(63) if len(batch) > 1 else 0
        try:
            for request in batch:
                request.batch = batch_id
                params = request.sampling_params
                hidden_ids = special_ids if params.skip_special_tokens else frozenset()
                generations.append(
                    Generation(
                        request, sink, self.tokenizer, hidden_ids, index, self._on_close, budget
                    )
                )
                self._submit(generations[-1])
                index += params.n
        except BaseException:
            for generation in generations:
                generation.cancel()
            raise
        return generations

    def abort(self, rid: str | None) -> int:
        """Aborts the tenant's generations with this id, or all for None, and returns how many."""
        oversees = tenants.current().oversees
        chosen = [
            generation
            for generation in self._running
            if rid in (None, generation.rid) and oversees(generation.request.tenant)
        ]
        for generation in chosen:
            generation.abort("Aborted")
        return len(chosen)

    def _submit(self, generation: Generation) -> None:
        self._running.add(generation)
        if problem := generation.request.validation_error:
            asyncio.get_running_loop().call_soon(generation.abort, f"Invalid request: {problem}")
        elif generation.request.sampling_params.tokens_keep is not None:
            generation.handle = ShiftingHandle(self.pools, generation.request, generation)
        else:
            generation.handle = self.pools.submit(generation.request, generation)
            self.sessions.begin(generation)

    def _on_close(self, generation: Generation) -> None:
        self._running.discard(generation)
        self.sessions.end(generation)

    async def _resolve_prompt(
        self, request: TokenizedGenerateReqInput, add_special_tokens: bool
    ) -> None:
        text, request.input_text = request.input_text, None
        if request.input_embeds is not None:
            if self.config.layer_input_size:
                raise invalid("input_embeds", "cannot stand for this model's per-layer embeddings")
            if request.logprob_start_len != -1:
                raise invalid("logprob_start_len", "cannot score input_embeds, which have no ids")
            digest = await asyncio.to_thread(
                validation.digest_embeds, request.input_embeds, self.config.hidden_size
            )
            request.input_ids = [0] * len(request.input_embeds)
            request.input_digests.append((0, digest))
        elif request.input_ids is None and text:
            context_length = self.pools.context_length
            must_fit = request.sampling_params.tokens_keep is None
            if must_fit and len(text) > context_length * self.tokenizer.longest_token_chars:
                problem = f"is longer than the maximum context length of {context_length} tokens"
                raise invalid("input_ids", problem)
            request.input_ids = await self.tokenize(text, "input_ids", add_special_tokens)


def _without_router_fields(raw: TokenizedGenerateReqInput) -> TokenizedGenerateReqInput:
    """Returns a copy in which the fields that only the router may set are cleared."""
    if isinstance(raw.rid, list):
        raise invalid("rid", "must be one string")
    blank = TokenizedGenerateReqInput(sampling_params=raw.sampling_params)
    request = replace(
        raw,
        rid=raw.rid or request_ids.mint(),
        sampling_params=replace(raw.sampling_params),
        http_worker_ipc=None,
        **{name: getattr(blank, name) for name in ROUTER_FIELDS},
    )
    request.tenant, request.received_time = tenants.current().name, time.time()
    request.has_own_seed = raw.sampling_params.seed is not None
    return request
