"""The daemon's collection of sites: creation, removal and checkpoints."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import structlog

from airtakt.core.errors import InputError, LimitError
from airtakt.core.inventory import check_name
from airtakt.daemon.attachments import Attachments
from airtakt.daemon.config import Config, SiteSettings
from airtakt.daemon.hosted_site import HostedSite
from airtakt.daemon.security.access import Caller
from airtakt.daemon.storage.store import Store, StoreError
from airtakt.wire.address import DEFAULT_SITE

log = structlog.get_logger()


class UnknownSiteError(InputError):
    """A request names a site that the daemon does not host."""


class Sites:
    """The hosted sites, by name."""

    def __init__(self, config: Config, store: Store, attachments: Mapping[str, Attachments]) -> None:
        self.config, self.store = config, store
        self._permanent = config.sites or {DEFAULT_SITE: SiteSettings()}
        self.hosted = {
            name: HostedSite(name, settings, config.limits, store, attachments.get(name, Attachments()))
            for name, settings in self._permanent.items()
        }
        for name in store.list_sites():
            if name not in self.hosted and config.creates_sites:
                self.hosted[name] = self._create_default_site(name)
            elif name not in self.hosted:
                log.warning("a stored site is not in the config, so it is kept but not served", site=name)
        # Nothing is written before every site has been restored without error.
        for hosted in self.hosted.values():
            hosted.apply_config_changes()

    def get_site(self, name: str, caller: Caller) -> HostedSite:
        """Return the site `name`. Raises `UnknownSiteError`, which lists only sites visible to `caller`."""
        if name not in self.hosted:
            known_names = (
                ", ".join(repr(candidate.name) for candidate in self.list_visible_sites(caller)[:10])
                or "none"
            )
            raise UnknownSiteError(
                f"there is no site {name[:40]!r}; add it to the config (existing sites: {known_names})"
            )
        return self.hosted[name]

    @contextmanager
    def create_site(self, name: str) -> Iterator[HostedSite]:
        """Yield a new site, which is added only if the block succeeds.

        Raises `InputError` for an invalid `name`, and `LimitError` past `limits.sites`.
        """
        check_name("a site's name", name)
        if len(self.hosted) >= self.config.limits.sites:
            raise LimitError(
                f"site count would exceed limits.sites={self.config.limits.sites}; "
                "remove a site, or increase limits.sites"
            )
        hosted = self._create_default_site(name)
        yield hosted
        self.hosted[name] = hosted
        log.info("site created on first use", site=name)

    def remove_site(self, name: str) -> None:
        """Delete a site and its stored data. Raises `InputError` if the config requires the site."""
        if name in self._permanent:
            raise InputError(
                f"site {name!r} is always served under this config; remove it from the config first"
            )
        self.store.remove_site(name)
        self.hosted.pop(name, None)
        log.info("site removed", site=name)

    def list_visible_sites(self, caller: Caller) -> list[HostedSite]:
        """Return the sites that `caller` may access, sorted by name."""
        return [hosted for name, hosted in sorted(self.hosted.items()) if caller.can_access_site(name)]

    async def write_checkpoints(self, older_than_s: float) -> None:
        """Checkpoint the sites with changes at least `older_than_s` old, or all after a store failure."""
        due_sites = [
            candidate
            for candidate in self.hosted.values()
            if self.store.failure or candidate.unsaved_s >= older_than_s
        ]
        for hosted in self.hosted.values():
            if hosted.recorder:
                hosted.recorder.flush()
        with suppress(StoreError):  # `store.failure` holds the cause.
            for hosted in due_sites:
                snapshot = hosted.take_snapshot()
                parts = await asyncio.to_thread(snapshot.pack_parts)
                if self.hosted.get(hosted.name) is hosted:
                    hosted.write_checkpoint(snapshot, parts)
        await self.store.sync_to_disk()

    def _create_default_site(self, name: str) -> HostedSite:
        return HostedSite(name, SiteSettings(), self.config.limits, self.store, Attachments())
