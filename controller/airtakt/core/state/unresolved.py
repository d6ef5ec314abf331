"""Finds the devices whose radio link cannot currently be identified."""

from collections.abc import Iterable

import numpy as np

from airtakt.core.formatting import format_names
from airtakt.core.state.site import Site

MAX_LINK_AGE_S = 10.0


def find_unresolved_devices(site: Site, stale_sources: Iterable[str] = ()) -> list[str]:
    """Return the sorted names of devices with an expired RNTI binding or an unmatched stable binding.

    A stable binding is unmatched if a core is in use and no report was attributed within `MAX_LINK_AGE_S`.
    """
    network, names = site.network, set(site.network.rnti_bindings.expiry_reasons)
    if network.has_core and len(rows := site.inventory.stable_rows):
        age_s = np.fmin.reduce(site.compute_age_s(network.links.records[rows], stale_sources), axis=(1, 2))
        names.update(site.inventory.names[row] for row in rows[~(age_s <= MAX_LINK_AGE_S)].tolist())
    return sorted(names)


def describe_unresolved_devices(site: Site, stale_sources: Iterable[str] = ()) -> tuple[str, ...]:
    """Return the entry of `Plan.reasons` that names the unresolved devices, if there are any."""
    names = find_unresolved_devices(site, stale_sources)
    return (f"identity: no radio link is identified for {format_names(names)}",) if names else ()
