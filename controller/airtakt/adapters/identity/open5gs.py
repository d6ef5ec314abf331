"""A client of the info API of Open5GS 2.7.7 and later: `/gnb-info`, `/ue-info` and `/pdu-info`."""

import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import aiohttp
import orjson

from airtakt.adapters.identity.core_view import AmfUe, PduAddress
from airtakt.core.labels import normalize_label

PAGE_SIZE = 100
"""The API's maximum."""
MAX_PAGES = 1_000
MAX_PAGE_BYTES = 2**22
REQUEST_TIMEOUT_S = 2.0

ItemT = TypeVar("ItemT")


class CoreApiError(Exception):
    """A poll failed. The message contains no part of the reply, and so no subscriber identifier."""


def parse_gnb(item: dict[str, Any]) -> Iterator[int]:
    """Yield the ID of a `/gnb-info` item, unless its NG setup is incomplete."""
    if item.get("ng", {}).get("setup_success", True):
        yield int(item["gnb_id"])


def parse_ue(item: dict[str, Any]) -> Iterator[AmfUe]:
    """Yield the UE of a `/ue-info` item, unless it is not yet authenticated."""
    if not (imsi_label := _format_imsi_label(item)):
        return
    gnb = item.get("gnb", {})
    if item.get("cm_state") != "connected" or "ran_ue_ngap_id" not in gnb:
        yield AmfUe(imsi_label)
        return
    ids = (gnb["ran_ue_ngap_id"], gnb["amf_ue_ngap_id"], item["location"]["nr_cgi"]["nci"])
    yield AmfUe(imsi_label, *map(int, (*ids, item.get("m_tmsi", -1))))


def parse_addresses(item: dict[str, Any]) -> Iterator[PduAddress]:
    """Yield the addresses of the sessions of a `/pdu-info` item."""
    if imsi_label := _format_imsi_label(item):
        for session in item["pdu"]:
            for address in filter(None, (session.get("ipv4"), session.get("ipv6"))):
                yield PduAddress(imsi_label, normalize_label(f"ip:{address[:45]}"))


def parse_page(
    body: bytes, parse_item: Callable[[dict[str, Any]], Iterator[ItemT]]
) -> tuple[list[ItemT], bool]:
    """Return the items of a reply, and whether another page follows. Raises `CoreApiError`."""
    try:
        reply = orjson.loads(body)
        if not reply:
            raise CoreApiError("the reply is empty, which Open5GS sends if a page exceeds its buffer")
        if reply["pager"].get("truncated"):
            raise CoreApiError("the reply is truncated")
        return [value for item in reply["items"] for value in parse_item(item)], "next" in reply["pager"]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CoreApiError("the reply is not a complete page of the Open5GS info API") from None


def _format_imsi_label(item: dict[str, Any]) -> str:
    digits = item.get("supi", "").removeprefix("imsi-")
    return f"imsi:{digits}" if digits.isdecimal() and len(digits) <= 15 else ""


class Open5gsClient:
    """Reads paged lists. Uses no proxy and follows no redirect. Create it in a running event loop."""

    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT_S), cookie_jar=aiohttp.DummyCookieJar()
        )
        self._last_pages: dict[str, tuple[bytes, list[Any], bool]] = {}

    async def aclose(self) -> None:
        """Close the connections."""
        await self._session.close()

    async def fetch_gnb_ids(self, amf_url: str) -> list[int]:
        """Return the ID of each connected gNB. Raises `CoreApiError`."""
        return await self._fetch_list(amf_url, "gnb-info", parse_gnb)

    async def fetch_ues(self, amf_url: str) -> list[AmfUe]:
        """Return the connected and idle UEs. Raises `CoreApiError`."""
        return await self._fetch_list(amf_url, "ue-info", parse_ue)

    async def fetch_addresses(self, smf_url: str) -> list[PduAddress]:
        """Return the assigned IP addresses. Raises `CoreApiError`."""
        return await self._fetch_list(smf_url, "pdu-info", parse_addresses)

    async def _fetch_list(
        self, base_url: str, endpoint: str, parse_item: Callable[[dict[str, Any]], Iterator[ItemT]]
    ) -> list[ItemT]:
        items: list[ItemT] = []
        try:
            for page in range(MAX_PAGES):
                # `pager.next` omits the page size, so it is not followed.
                url = f"{base_url}/{endpoint}?page={page}&page_size={PAGE_SIZE}"
                body, last_page = await self._fetch_body(url), self._last_pages.get(url)
                if last_page is None or last_page[0] != body:
                    last_page = self._last_pages[url] = (body, *parse_page(body, parse_item))
                items += last_page[1]
                if not last_page[2]:
                    return items
            raise CoreApiError(f"the list exceeds {MAX_PAGES:,} pages")
        except CoreApiError as error:
            raise CoreApiError(f"{base_url}/{endpoint}: {error}") from None

    async def _fetch_body(self, url: str) -> bytes:
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status != 200:
                    raise CoreApiError(f"HTTP status {response.status}")
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_PAGE_BYTES:
                        raise CoreApiError(f"the reply exceeds {MAX_PAGE_BYTES:,} bytes")
                return bytes(body)
        except TimeoutError:
            raise CoreApiError(f"no reply within {REQUEST_TIMEOUT_S:g} s") from None
        except (aiohttp.ClientSSLError, aiohttp.ClientConnectorDNSError) as error:
            raise CoreApiError(str(error.os_error)) from None
        except (aiohttp.ClientError, OSError) as error:
            number = getattr(error, "errno", None)
            raise CoreApiError(os.strerror(number) if number else "no complete HTTP/1.1 reply") from None
