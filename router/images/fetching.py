"""Fetches an image from a host that the operator has allowed."""

import asyncio
import re
import zlib
from collections.abc import Callable, Collection

import aiohttp
from yarl import URL

from baton.images.messages import MAX_IMAGE_BYTES, ImageError
from baton.version import __version__

MAX_REDIRECTS = 5
TIMEOUT_S = 20  # for one image, with all its redirects

_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_URL_LENGTH = 16_384
_PRINTABLE_ASCII = re.compile(r"[!-~]*")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_HEADERS = {
    "User-Agent": f"baton/{__version__}",
    "Accept": "image/jpeg, image/png, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
}
_TOO_LARGE = f"is larger than {MAX_IMAGE_BYTES >> 20} MiB"


async def fetch(address: str, hosts: Collection[str], count: Callable[[int], None]) -> bytes:
    """Return the file at an HTTP or HTTPS URL. `count` takes the size of each part that arrives, and may refuse it.

    No error shows more of a URL than its host, since the rest may hold a signature.
    """
    url = _parsed(address)
    _check(url, hosts, "is")
    try:
        async with asyncio.timeout(TIMEOUT_S), _session() as session:
            for _ in range(1 + MAX_REDIRECTS):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _body_of(response, count)
                    url = url.join(_parsed(response.headers["Location"]))
                _check(url, hosts, "is redirected to")
    except TimeoutError:
        raise ImageError(f"was not fetched from {url.raw_host} within {TIMEOUT_S} s") from None
    except (aiohttp.ClientError, OSError, ValueError, zlib.error) as error:
        raise ImageError(f"could not be fetched from {url.raw_host}: {type(error).__name__}") from None
    raise ImageError(f"is redirected more than {MAX_REDIRECTS} times")


def _session() -> aiohttp.ClientSession:
    """Return a session that takes no proxy or password from the environment, and keeps no cookie."""
    return aiohttp.ClientSession(
        headers=_HEADERS, trust_env=False, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
    )


def _parsed(address: str) -> URL:
    if len(address) > _MAX_URL_LENGTH:
        raise ImageError(f"has a URL of more than {_MAX_URL_LENGTH} characters")
    address = address.strip()
    try:
        # A URL that needs no quoting is sent as it is, since quoting it anew would break a signature.
        url = URL(address, encoded=bool(_PRINTABLE_ASCII.fullmatch(address)))
        url.explicit_port  # noqa: B018 - this parses the host and the port, which may fail
    except ValueError:
        raise ImageError("has a malformed URL") from None
    return url


def _check(url: URL, hosts: Collection[str], verb: str) -> None:
    """Check the very object that aiohttp will connect to, so that no second parser can read another host in it."""
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise ImageError(f"{verb} a URL that is neither HTTP nor HTTPS")
    if "@" in url.raw_authority:
        raise ImageError(f"{verb} a URL with a user's name or password, which Baton does not send")
    if url.raw_host.lower() not in hosts:
        raise ImageError(f"{verb} a URL on {url.raw_host!a:.300}, which is not in --allowed-media-domains")


async def _body_of(response: aiohttp.ClientResponse, count: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise ImageError(f"could not be fetched: {response.url.raw_host} answered with status {response.status}")
    if (response.content_length or 0) > MAX_IMAGE_BYTES:
        raise ImageError(_TOO_LARGE)
    parts = []
    size = 0
    async for part in response.content.iter_any():
        size += len(part)
        if size > MAX_IMAGE_BYTES:
            raise ImageError(_TOO_LARGE)
        count(len(part))
        parts.append(part)
    encoding = response.headers.get("Content-Encoding", "").strip().lower()
    file = await asyncio.to_thread(_unpacked, parts, encoding)
    count(max(len(file) - size, 0))
    return file


def _unpacked(parts: list[bytes], encoding: str) -> bytes:
    """Join a body's parts. Stores of objects send a file compressed if it was uploaded so, whatever they are asked."""
    body = b"".join(parts)
    if encoding not in ("gzip", "x-gzip", "deflate"):
        return body  # any other value is mostly a mistake, such as utf-8, and the decoder will tell
    file = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(body, MAX_IMAGE_BYTES + 1)
    if len(file) > MAX_IMAGE_BYTES:
        raise ImageError(_TOO_LARGE)
    return file
