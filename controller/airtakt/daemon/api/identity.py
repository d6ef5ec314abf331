"""The SuggestBindings handler, and the identity fields of the status."""

import asyncio

from airtakt.daemon.hosted_site import HostedSite
from airtakt.daemon.identity import list_unresolved_devices
from airtakt.daemon.security.access import Caller
from airtakt.daemon.security.permissions import Permission
from airtakt.daemon.sites import Sites
from airtakt.v1 import inventory_pb2, status_pb2
from airtakt.wire.address import DEFAULT_SITE


class SuggestionHandler:
    """Computes one request at a time in a thread, which bounds memory and does not block plans."""

    def __init__(self, sites: Sites) -> None:
        self._sites, self._lock = sites, asyncio.Lock()

    async def suggest_bindings(
        self, caller: Caller, request: inventory_pb2.SuggestBindingsRequest
    ) -> inventory_pb2.SuggestBindingsResponse:
        """Return the best RNTI for each learner without one. Raises `PermissionError`, `UnknownSiteError`."""
        from airtakt.core.suggestion import suggest_bindings

        caller.require(Permission.READ, request.site or DEFAULT_SITE)
        hosted = self._sites.get_site(request.site or DEFAULT_SITE, caller)
        async with self._lock:
            inventory, unbound = hosted.site.inventory, set(hosted.site.network.unbound)
            sources = hosted.traffic_history.copy_sources()
            suggestions = await asyncio.to_thread(suggest_bindings, sources, inventory, unbound)
        bound_names = {name for names in inventory.rnti_bindings.values() for name in names}
        return inventory_pb2.SuggestBindingsResponse(
            suggestions=[
                inventory_pb2.SuggestedBinding(
                    device=device, source=source, label=label, confidence=confidence
                )
                for device, source, label, confidence in suggestions
                if device not in bound_names
            ]
        )


def add_identity_status(status: status_pb2.SiteStatus, hosted: HostedSite, max_devices: int) -> None:
    """Add the unresolved devices, the state of the core, and what it knows about each unbound label."""
    for name, reason, detail in list_unresolved_devices(hosted)[:max_devices]:
        status.unresolved.add(name=name, reason=reason, detail=detail)
    if hosted.core:
        for name, failure in hosted.core.failures.items():
            status.identity_inputs.add(name=name, failure=failure)
        for unbound in status.unbound:
            unbound.identity, unbound.detail = hosted.core.describe_label(unbound.source, unbound.label)
