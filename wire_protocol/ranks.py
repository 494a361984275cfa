"""What ranks and the router tell each other about themselves."""

import enum
from typing import Any

import msgspec

from wire_protocol.cache_groups import CacheGroups
from wire_protocol.config.settings import DRAFT_TOKENS, MAX_NUM_SEQS
from wire_protocol.costs import Costs
from wire_protocol.request import Address, Message, Peer

PROTOCOL_VERSION = 4
HEARTBEAT_SECONDS = 0.25
SILENCE_SECONDS = 3.0  # a peer that owes an answer for this long is taken for dead


class Role(enum.StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class TpSockets(msgspec.Struct, frozen=True, kw_only=True):
    """How a process reaches those that it steps with. The numbers are inherited sockets."""

    tp_rank: int = 0
    rendezvous: str = ""  # the file through which their collectives find each other
    shards: list[list[int]] = []  # to each of a leader's followers, or to a follower's leader
    ranks: dict[int, int] = {}  # from a leader to each other leader


class RankSettings(msgspec.Struct, frozen=True, kw_only=True):
    """All that one rank needs in order to start."""

    model: str  # a hub name or a folder
    revision: str | None = None  # the commit, for a hub name
    hf_overrides: dict[str, Any] | None = None
    group: str  # the `id` in `/workers`
    dp_rank: int = 0
    role: Role
    router: Address  # hears every heartbeat, even while another router has claimed the rank
    host: str = "127.0.0.1"  # where to listen, and what to advertise
    device: str = "cpu"
    cores: tuple[int, ...] = ()  # the CPUs to pin to; with none, the affinity is left alone
    threads: int | None = None  # None means one for each of those cores
    kv_cache_tokens: int | None  # None fills what the model leaves of `gpu_share`
    transport: str = "auto"
    least_context: int = 0  # the pool must hold this many tokens
    gpus: tuple[str, ...] = ()  # UUIDs, one for each process; none means all that are visible
    gpu_share: float = 1.0  # of each of its GPUs' memory
    max_num_seqs: int = MAX_NUM_SEQS  # streams in a step
    max_num_batched_tokens: int | None = None  # None follows from the measured costs
    dummy_weights: bool = False
    quantization: str | None = None
    draft_tokens: int = DRAFT_TOKENS
    draft_model: str | None = None  # a hub name or a folder
    draft_revision: str | None = None
    tp_size: int = 1
    # With more than one, this is rank 0 of those that share experts, and it starts the others.
    # `cores` and `threads` are then for them all.
    dp_size: int = 1
    tp_sockets: TpSockets = TpSockets()  # set for the processes that a rank starts


class PageCounts(msgspec.Struct, array_like=True, frozen=True):
    total: int
    free: int
    cached: int
    held: int


class DraftCounts(msgspec.Struct, array_like=True, frozen=True):
    """Draft tokens since the rank started. The names are keys of `/workers`."""

    guessed: int = 0
    accepted: int = 0


class Link(msgspec.Struct, array_like=True, frozen=True):
    """The outcome of reading real bytes from a peer."""

    transport: str | None
    problem: str | None = None
    bandwidth: float = 0.0  # bytes a second, for each shard


class Heartbeat(Message, kw_only=True):
    group: str
    dp_rank: int
    role: Role  # the role that the rank started with, or was claimed for
    pid: int = 0
    started: float = 0.0  # tells a restarted rank from its predecessor
    peer: Peer
    pages: PageCounts
    page_tokens: int
    max_streams: int
    costs: Costs
    running: int = 0
    waiting: int = 0
    step_seconds: float = 0.0  # how long the step in progress has taken so far
    peer_list: int = 0  # serial of the last peer list, so all that was sent before it has arrived
    rids: list[str] = []  # every request that the rank holds
    links: dict[str, Link]  # by the incarnation of the source
    links_version: int = 0  # counts the changes to `links`
    omits_links: bool = False  # `links` is left empty, as the router holds this version
    drafts: DraftCounts = DraftCounts()
    cache_serial: int = 0  # of the last cache events sent, so that their loss is noticed
    load_seconds: float = 0.0  # how long the rank took to start, which predicts a restart
    acks: list[int] = []  # the ids of the `CommandCall`s heard since the last heartbeat, all obeyed
    leader_pid: int = 0  # ending this process restarts the rank and all that step with it
    cache_groups: CacheGroups = CacheGroups()

    def tokens_in(self, pages: int) -> int:
        """Returns the tokens that so many pages hold if every layer keeps them all."""
        return pages * self.page_tokens // self.cache_groups.count

    @property
    def longest_tokens(self) -> int:
        """The length of the longest sequence that the rank's pool can compute."""
        return self.cache_groups.longest(self.pages.total) * self.page_tokens


class PeerList(Message):
    """The router's heartbeat: the peers that this rank should let go of, and should probe."""

    serial: int
    step_budget: float  # the seconds that a step may take while streams wait on it
    gone: list[str]  # incarnations
    probe: list[Peer]
    links_version: int = -1  # of the rank's links, as the router holds them
    wants_whole_cache: bool = False  # the router has missed some of the rank's cache events


class Claim(Message):
    """Tells a `twinpool worker`, and then its ranks, which router to serve and in which role."""

    incarnation: str  # the router's
    router: Address
    group: str
    role: Role
    may_leave: bool = False  # the worker has asked to leave, and the router has emptied it


class Hello(Message):
    """Tells a worker of another's ranks, when a router that sends no peer lists pairs them."""

    worker: Address
    peers: list[Peer]


class Abort(Message):
    rid: str
    choice: int | None = None  # None means every choice
