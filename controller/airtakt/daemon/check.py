"""Config validation that opens neither a port nor the state file."""

from airtakt.core.errors import InputError
from airtakt.core.events import InventoryChange
from airtakt.core.state.site import Site
from airtakt.daemon.config import Config
from airtakt.daemon.inventory import validate_change
from airtakt.daemon.policies import load_configured_policy
from airtakt.daemon.security.access import Access
from airtakt.daemon.security.tls import create_ssl_context


def check_config(config: Config) -> None:
    """Raise `InputError` for an invalid token, certificate, policy or inventory in `config`."""
    Access(config.clients)
    for tls in filter(None, (config.grpc.tls, config.metrics.tls)):
        create_ssl_context(tls)
    for name, site in config.sites.items():
        try:
            load_configured_policy(site.policy)
            load_configured_policy(site.shadow_policy)
            inventory = InventoryChange(site.devices, sensor_classes=site.sensor_classes)
            validate_change(inventory, Site(), config.limits.devices)
        except InputError as error:
            raise InputError(f"site {name!r}: {error}") from None
