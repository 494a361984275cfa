"""Lets a peer pull a cached prefix. It keeps no state, so a vanished receiver pins nothing."""

from engine_core.kv_cache.page_pool import PagePool
from wire_protocol.rooms import AskFetchCommit, CommitRefused, FetchCommit, FetchPrefix, Offer


def answer(
    pages: PagePool, message: FetchPrefix | AskFetchCommit
) -> Offer | FetchCommit | CommitRefused:
    if isinstance(message, FetchPrefix):
        found = pages.find(message.keys)
        if len(found) == len(message.keys):
            pages.hold(found)
            pages.release(found)  # now they are the last to be evicted
            return Offer(message.room, found, len(found), pages.generation)
    elif pages.unchanged_since(message.pages, message.generation):
        return FetchCommit(message.room)
    return CommitRefused(message.room)
