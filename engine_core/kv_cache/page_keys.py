"""Hashes of pages, which are equal exactly when the pages' KV is interchangeable."""

import struct
from hashlib import blake2b

from wire_protocol.request import TokenizedGenerateReqInput

KEY_BYTES = 16


def extend_keys(
    keys: list[bytes],
    tokens: list[int],
    request: TokenizedGenerateReqInput,
    fingerprint: str,
    page_tokens: int,
) -> list[bytes]:
    """Appends to `keys` one for each further full page of `tokens`, and returns it.

    Each key is chained to the one before, so it covers the model, the salt and all earlier input.
    """
    for index in range(len(keys), len(tokens) // page_tokens):
        parent = keys[-1] if keys else root_key(request, fingerprint)
        start = index * page_tokens
        keys.append(page_key(parent, tokens[start : start + page_tokens], start, request))
    return keys


def page_key(
    parent: bytes, tokens: list[int], start: int, request: TokenizedGenerateReqInput
) -> bytes:
    """Returns the key of a page, full or not, that holds `tokens` from position `start` on."""
    key = blake2b(parent, digest_size=KEY_BYTES)
    key.update(struct.pack(f"{len(tokens) + 1}q", len(tokens), *tokens))
    for position, digest in request.input_digests:
        if start <= position < start + len(tokens):
            key.update(position.to_bytes(8) + digest)
    return key.digest()


def reuse_limit(request: TokenizedGenerateReqInput, tokens: int, generated: int) -> int:
    """Returns how many leading tokens may come from the cache: those with no wanted output."""
    if request.return_hidden_states and not generated:
        return 0
    start = scored_from(request, generated)
    return tokens - 1 if start is None else start


def scored_from(request: TokenizedGenerateReqInput, generated: int) -> int | None:
    wanted = request.return_logprob and request.logprob_start_len >= 0 and not generated
    return request.logprob_start_len if wanted else None


def root_key(request: TokenizedGenerateReqInput, fingerprint: str) -> bytes:
    return blake2b(f"{fingerprint}{request.tenant}\0{request.cache_salt or ''}".encode()).digest()
