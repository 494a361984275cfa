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
class Choice:
    index: int
    route: Route = field(default_factory=Route)
    tokens: list[int] = field(default_factory=list)
    done: bool = False
    attempt: "Attempt | None" = None  # the only one whose output counts
    early: dict[int, TokenReport] = field(default_factory=dict)  # those that overtook another
    failed_attempts: int = 0  # failed attempts since the last one that got to decode


@dataclass(slots=True, eq=False)
class Job:
    id: str
    request: TokenizedGenerateReqInput
    listener: Listener
    choices: list[Choice]
    accepted: float
    record: RequestRecord
    priority: int = 0  # among its tenant's waiting requests; the ranks obey that of `request`
    round: int = 0  # of its tenant's queue
    deadline: float = 0.0  # for its first tokens
    page_keys: list[bytes] = field(default_factory=list)  # of its prompt
    prompt_reported: bool = False
    attempts_started: int = 0
    paired_leg: Leg | None = None  # set if another router sent the other leg to another worker

    @property
    def may_be_deferred(self) -> bool:
        """Not once begun, nor as one leg, which could wait for memory held for its other leg."""
        return not (self.attempts_started or self.request.output_ids or self.paired_leg)


@dataclass(slots=True, eq=False)
class Attempt:
    """One try at some choices: either all of a fresh request's, or one that is under way."""

    rid: str
    job: Job
    choices: list[Choice]  # in the order that the ranks number them
    prefill: RankView
    decode: RankView
    dispatch: Dispatch  # what its prefill rank is sent
    started: float
    peer_list: int  # a heartbeat that cites a later peer list was made after the dispatch arrived
    prompt: QueuedPrompt | None = None  # its place in the queue, until it is prefilled
    incoming: bool = False  # whether the decode rank has yet to give it pages
    handed_off: bool = False
    missing_since: dict[RankView, float] = field(default_factory=dict)
    gap_since: float | None = None

    @property
    def request(self) -> TokenizedGenerateReqInput:
        return self.dispatch.request

    @property
    def live_choices(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.attempt is self]

    @property
    def prompt_tokens(self) -> int:
        return len(self.request.input_ids or ()) + len(self.request.output_ids)

    @property
    def ranks(self) -> list[RankView]:
        """Those that it still depends on."""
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
    """Leaves out what only prefill reads. `input_digests` stands for it in page keys."""
    return replace(request, input_embeds=None, multimodal_inputs=None, input_ids_unpadded=None)


def check_encodable(request: TokenizedGenerateReqInput) -> None:
    try:
        encode(without_prompt_payloads(request))
    except OverflowError:
        raise RequestError("an integer in this request does not fit in 64 bits") from None


def continuation(job: Job, choices: list[Choice], rid: str) -> TokenizedGenerateReqInput:
    """The request that yields the tokens which `choices` still lack."""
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
