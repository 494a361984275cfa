"""Gets an image's bytes: from the URL itself, or from a host that the operator has listed."""

import asyncio
import base64
from collections.abc import Iterable

import aiohttp
from yarl import URL

from orchestrator.api.errors import check_size, invalid
from wire_protocol.config import limits
from wire_protocol.errors import StartupError

_REDIRECTS = (301, 302, 303, 307, 308)
# Encoders wrap lines, leave out the padding, and may use the alphabet for URLs.
_TO_PLAIN_BASE64 = str.maketrans("-_", "+/", " \t\r\n")


class Sources:
    def __init__(self, hosts: Iterable[str]) -> None:
        self._allowed = {_host_and_port(host) for entry in hosts for host in entry.split(",")}

    async def read(self, source: str, field: str) -> bytes:
        """Reads `source`, which is a `data:`, `http:` or `https:` URL, or bare base64."""
        scheme, colon, _ = source[:32].lower().partition(":")
        if scheme == "data" or not colon:
            return await asyncio.to_thread(_decode, source, field)
        try:
            async with asyncio.timeout(limits.IMAGE_FETCH_SECONDS):
                return await self._fetch(URL(source), field)
        except TimeoutError:
            problem = f"took more than {limits.IMAGE_FETCH_SECONDS:g} s to fetch"
        except (aiohttp.ClientError, ValueError) as error:
            problem = f"could not be fetched ({type(error).__name__})"
        raise invalid(field, f"has an image that {problem}")

    async def _fetch(self, url: URL, field: str) -> bytes:
        # Nothing is inflated on the way in, so the size limit bounds the memory used.
        plain = {"Accept-Encoding": "identity"}
        async with aiohttp.ClientSession(headers=plain, auto_decompress=False) as session:
            for _ in range(limits.MAX_IMAGE_REDIRECTS + 1):
                self._check(url, field)
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _read_body(response, field)
                    url = url.join(URL(response.headers["Location"]))
        problem = f"has a URL that redirects more than {limits.MAX_IMAGE_REDIRECTS} times"
        raise invalid(field, problem)

    def _check(self, url: URL, field: str) -> None:
        if url.scheme not in ("http", "https"):
            raise invalid(field, "has an image whose URL is not data:, http: or https:")
        if self._allowed.isdisjoint({(url.raw_host, None), (url.raw_host, url.port)}):
            where = f"{url.raw_host}:{url.port}"[:300]
            problem = f"has an image at {where}, which is not in this server's --image-hosts"
            raise invalid(field, f"{problem}. Send it as a data: URL")


def _host_and_port(entry: str) -> tuple[str | None, int | None]:
    problem = f"--image-hosts takes names such as example.com or example.com:8443, not {entry!r}."
    try:
        url = URL(f"//{entry.strip()}")
        host, port = url.raw_host, url.explicit_port
    except ValueError:
        raise StartupError(problem) from None
    if not host or any(character in entry for character in "/*@?#"):
        raise StartupError(problem)
    return host, port


def _decode(source: str, field: str) -> bytes:
    header, _, encoded = source.rpartition(",")
    if header and not header.lower().endswith(";base64"):
        raise invalid(field, "has a data: URL that is not base64")
    encoded = encoded.translate(_TO_PLAIN_BASE64).rstrip("=")
    try:
        content = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise invalid(field, "has an image that is neither a URL nor valid base64") from None
    _check_bytes(len(content), field)
    return content


async def _read_body(response: aiohttp.ClientResponse, field: str) -> bytes:
    if response.status != 200:
        raise invalid(field, f"has an image whose host answered with status {response.status}")
    _check_bytes(response.content_length or 0, field)
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        _check_bytes(len(content), field)
    return bytes(content)


def _check_bytes(size: int, field: str) -> None:
    check_size(field, size, limits.MAX_IMAGE_BYTES, "bytes in one image")
