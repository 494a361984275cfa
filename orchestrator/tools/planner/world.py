"""A deployment on a simulated clock: the real life cycle and ranks, with the hardware left open."""

import heapq
import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bootstrap.receiver import Copy
from orchestrator.router.lifecycle import Lifecycle
from orchestrator.router.policy.targets import Targets
from wire_protocol.outputs import StepOutput
from wire_protocol.ranks import HEARTBEAT_SECONDS, Heartbeat, Link, RankSettings, Role
from wire_protocol.request import Address, Message, Peer
from worker_host.heartbeat import Identity, Probe
from worker_host.rank import Rank, SendMessage

ROUTER = Address("router", 1)


@dataclass(slots=True, eq=False)
class SimulatedRank:
    """One incarnation of a simulated rank."""

    identity: Identity
    rank: Rank
    stepping: bool = False
    has_news: bool = False  # Something has happened to the rank since its step began.

    @property
    def address(self) -> Address:
        return self.identity.peer.address


class World(ABC):
    def __init__(self, disaggregate: str, targets: Targets, seed: int) -> None:
        self.now = 0.0
        self.nodes: dict[Address, SimulatedRank] = {}
        self.lifecycle = Lifecycle(
            disaggregate, targets, partial(self.send, ROUTER), random.Random(seed)
        )
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._tick_router()

    @abstractmethod
    def send(self, sender: Address, to: Address, message: Message) -> None:
        """Calls `deliver` whenever the network would."""

    @abstractmethod
    def begin_step(self, node: SimulatedRank) -> None:
        """Starts the rank's next step, if it has one. `node.stepping` is true until it ends."""

    @abstractmethod
    def copy(self, node: SimulatedRank, copy: Copy) -> None:
        """Calls `Rank.end_copy` through `visit` when the copy would be done."""

    def probe(self, node: SimulatedRank, peer: Peer) -> None:
        node.rank.end_probe(peer, Link("simulated"))

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            self.now, _, action = heapq.heappop(self._agenda)
            action()

    def add_rank(
        self, group: str, dp_rank: int, role: Role, build: Callable[[Identity], Rank]
    ) -> SimulatedRank:
        number = next(self._order) + 1
        settings = RankSettings(
            model="", group=group, dp_rank=dp_rank, role=role, router=ROUTER, kv_cache_tokens=0
        )
        peer = Peer(str(number), Address(group, number), "", (), 0, b"")
        identity = Identity(settings, peer, number, self.now)
        node = self.nodes[peer.address] = SimulatedRank(identity, build(identity))
        self.after(0, partial(self._tick_rank, node))
        return node

    def deliver(self, to: Address, message: Message) -> None:
        if node := self.nodes.get(to):
            self.visit(node, lambda: node.rank.receive(message, self.now))
        elif isinstance(message, StepOutput):
            self.lifecycle.on_output(message, self.now)
        elif isinstance(message, Heartbeat):
            self.lifecycle.on_heartbeat(message, self.now)

    def visit(self, node: SimulatedRank, action: Callable[[], None]) -> None:
        """Runs `action` on the rank's I/O thread, then does what the rank asks for."""
        if node.address not in self.nodes:
            return
        action()
        self._act(node)
        node.has_news = True
        if not node.stepping:
            self.begin_step(node)
            self._act(node)

    def _act(self, node: SimulatedRank) -> None:
        for action in node.rank.take_actions(self.now):
            match action:
                case SendMessage():
                    self.send(node.address, action.to, action.message)
                case Copy():
                    self.copy(node, action)
                case Probe():
                    self.probe(node, action.peer)

    def _tick_router(self) -> None:
        self.lifecycle.tick(self.now)
        self.after(HEARTBEAT_SECONDS, self._tick_router)

    def _tick_rank(self, node: SimulatedRank) -> None:
        def tick() -> None:
            node.rank.tick(self.now)
            self.after(HEARTBEAT_SECONDS, partial(self._tick_rank, node))

        self.visit(node, tick)
