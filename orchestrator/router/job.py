"""The router's record of one request: the tokens it has accepted, and the attempts to get more."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from orchestrator.observability.record import RequestRecord
from orchestrator.router.contract import Listener, Route
from orchestrator.router.fleet import RankView
from orchestrator.router.policy.load import QueuedPrompt
from wire_protocol.dispatch import Dispatch, Leg, Phase
from wire_protocol.errors import RequestError
from wire_protocol.mailbox import encode
from wire_protocol.outputs import TokenReport
from wire_protocol.request import TokenizedGenerateReqInput


@dataclass(slots=True, eq=False)
class JobChoice:
    index: int
    route: Route = field(default_factory=Route)
    tokens: list[int] = field(default_factory=list)
    done: bool = False
    attempt: "Attempt | None" = None  # Only this attempt's output counts.
    early: dict[int, TokenReport] = field(default_factory=dict)  # These came out of order.
    failed_attempts: int = 0  # The count restarts whenever an attempt gets to decode.


@dataclass(slots=True, eq=False)
class Job:
    id: str
    request: TokenizedGenerateReqInput
    listener: Listener
    choices: list[JobChoice]
    accepted: float  # This is when the router took the request.
    record: RequestRecord
    priority: int = 0  # It orders a tenant's waiting requests. The ranks obey that of `request`.
    round: int = 0  # This is its round in the fair queue.
    deadline: float = 0.0  # Its first tokens are due at this time.
    page_keys: list[bytes] = field(default_factory=list)  # These hash the pages of its prompt.
    reported_by: str | None = None  # The listener has had the prompt report of this attempt.
    attempts_started: int = 0
    paired_leg: Leg | None = None  # It is set if another router sent the two legs apart.

    @property
    def may_be_deferred(self) -> bool:
        """Whether the router may queue this request.

        A started one may not, nor may a single leg: it could deadlock on its other leg's pages.
        """
        return not (self.attempts_started or self.request.output_ids or self.paired_leg)


@dataclass(slots=True, eq=False)
class Attempt:
    """One try, on a pair of ranks, at all choices of a new request or one that is under way."""

    rid: str
    job: Job
    choices: list[JobChoice]  # The ranks number them in this order.
    prefill: RankView
    decode: RankView
    dispatch: Dispatch  # The prefill rank is sent this.
    started: float
    peer_list: int  # A heartbeat that cites a later serial was made after the dispatch arrived.
    prompt: QueuedPrompt | None = None  # It is in the prefill rank's load until it is prefilled.
    incoming: bool = False  # The decode rank has yet to give it pages.
    handed_off: bool = False
    missing_since: dict[RankView, float] = field(default_factory=dict)
    gap_since: float | None = None  # A token has been missing from its stream since this time.

    @property
    def request(self) -> TokenizedGenerateReqInput:
        return self.dispatch.request

    @property
    def live_choices(self) -> list[JobChoice]:
        return [choice for choice in self.choices if choice.attempt is self]

    @property
    def prompt_tokens(self) -> int:
        return len(self.request.input_ids or ()) + len(self.request.output_ids)

    @property
    def ranks(self) -> list[RankView]:
        """The ranks that this attempt still depends on."""
        if self.handed_off or self.prefill is self.decode:
            return [self.decode]
        # A request for one token ends with its prefill.
        left = (self.request.sampling_params.max_new_tokens or 0) - len(self.request.output_ids)
        return [self.prefill, self.decode] if left > 1 else [self.prefill]

    def dispatch_for(self, rank: RankView) -> Dispatch:
        if rank is self.prefill:
            return self.dispatch
        assert self.dispatch.leg
        leg = replace(self.dispatch.leg, phase=Phase.DECODE)
        return Dispatch(without_prompt_payloads(self.request), leg, self.dispatch.due_in_seconds)


def without_prompt_payloads(request: TokenizedGenerateReqInput) -> TokenizedGenerateReqInput:
    """Drops the inputs that only prefill needs. `input_digests` stands for them in page keys."""
    return replace(request, input_embeds=None, multimodal_inputs=None, input_ids_unpadded=None)


def check_encodable(request: TokenizedGenerateReqInput) -> None:
    try:
        encode(without_prompt_payloads(request))
    except OverflowError:
        raise RequestError("an integer in this request does not fit in 64 bits") from None


def continuation(job: Job, choices: list[JobChoice], rid: str) -> TokenizedGenerateReqInput:
    """Returns the request that yields the tokens which `choices` still lack."""
    first, params = choices[0], job.request.sampling_params
    assert params.seed is not None
    seed = (params.seed + first.index) % 2**64
    return replace(
        job.request,
        rid=rid,
        input_text=None,
        # A rank pre-empts the youngest, and a client could claim any age.
        created_time=job.request.received_time or job.request.created_time,
        sampling_params=replace(params, n=len(choices), seed=seed),
        output_ids=list(first.tokens),
    )
