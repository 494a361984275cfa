"""Names for full pages, equal exactly when their KV is interchangeable."""

from array import array
from hashlib import blake2b

from engine_core.batch import PAGE_TOKENS
from wire_protocol.request import TokenizedGenerateReqInput

KEY_BYTES = 16


def extend_keys(
    keys: list[bytes], tokens: list[int], request: TokenizedGenerateReqInput, fingerprint: str
) -> list[bytes]:
    """Appends to `keys` one for each further full page of `tokens`, and returns it.

    Each key is chained to the one before, so it covers the model, the salt and all earlier input.
    """
    for index in range(len(keys), len(tokens) // PAGE_TOKENS):
        parent = keys[-1] if keys else _root(request, fingerprint)
        start = index * PAGE_TOKENS
        key = blake2b(parent, digest_size=KEY_BYTES)
        key.update(array("q", tokens[start : start + PAGE_TOKENS]))
        for position, digest in request.input_digests:
            if position // PAGE_TOKENS == index:
                key.update(position.to_bytes(8) + digest)
        keys.append(key.digest())
    return keys


def _root(request: TokenizedGenerateReqInput, fingerprint: str) -> bytes:
    return blake2b(f"{fingerprint}\0{request.cache_salt or ''}".encode()).digest()
