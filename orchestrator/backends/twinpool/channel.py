"""The channel to Twinpool's own ranks, whether Ray or `twinpool worker` started them."""

import asyncio
import logging

from orchestrator.per_turn import PerTurn
from orchestrator.router.channel import OnHangup, RankChannel, Receive
from wire_protocol.mailbox import Mailbox
from wire_protocol.request import Address, Message

log = logging.getLogger(__name__)


class MailboxChannel(RankChannel):
    def __init__(self, host: str, secret: bytes, port: int = 0) -> None:
        self._host, self._secret, self._port = host, secret, port
        # Messages that are sent together wake ZeroMQ's thread once, and that is their main cost.
        self._unsent = PerTurn(self._send_all)

    def open(self, receive: Receive, on_hangup: OnHangup) -> None:
        self._mailbox = Mailbox(self._host, self._secret, on_hangup, self._port)
        self.address = self._mailbox.address
        self._delivery = asyncio.create_task(self._deliver(receive))

    def send(self, to: Address, message: Message) -> None:
        self._unsent.add((to, message))

    def tick(self, now: float) -> None:
        self._mailbox.close_idle()

    async def close(self) -> None:
        self._delivery.cancel()
        await asyncio.wait([self._delivery])
        self._unsent.flush()
        self._mailbox.close()

    async def _deliver(self, receive: Receive) -> None:
        try:
            await self._mailbox.deliver(receive)
        except Exception:
            log.exception("the router has stopped working")

    def _send_all(self, messages: list[tuple[Address, Message]]) -> None:
        for to, message in messages:
            try:
                self._mailbox.send(to, message)
            except Exception:
                log.exception("the router could not send a message to %s", to)
