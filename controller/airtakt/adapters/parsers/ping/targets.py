"""Finds the target of each line when one input has the output of several pings, and labels the targets."""

from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.parsers.ping.runs import PingTarget
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError


class TargetSelector:
    """A sole target has the source's device name. Several are labelled by host.

    Adding a second target raises InputError for a file with `settings.device`.
    """

    def __init__(self, settings: SourceSettings, context: ParseContext) -> None:
        self.targets: list[PingTarget] = []
        self.current: PingTarget | None = None
        self.is_interleaved = False
        """Whether several pings write at once, so that a line without an address has no known target."""
        self._settings, self._context = settings, context
        self._targets_by_host: dict[str, PingTarget] = {}
        """Keyed by both name and address."""

    def select_if_known(self, host_name: str) -> None:
        """Make the target with this name or address the current one, if there is one."""
        self.current = self._targets_by_host.get(host_name, self.current)

    def select_by_address(self, address: str) -> PingTarget:
        """Return the target of a line with the reply `address`, or the current one if that is empty."""
        current, target = self.current, self._targets_by_host.get(address)
        if target is None:
            # After a header, a reply from an unknown address belongs to that header's target.
            if current and (not address or (current.run and current.run.has_header)):
                return current
            return self.select_by_name(address)
        if target is not current:
            self.is_interleaved |= bool(target.run and current and current.run)
            self.current = target
        return target

    def select_by_name(self, host_name: str, address: str = "", *, is_named: bool = False) -> PingTarget:
        """Return the target, adding it if new. With `is_named`, even a sole one gets its host label."""
        target = self._targets_by_host.get(host_name) or self._targets_by_host.get(address)
        if target is None and self.targets and not self.targets[0].host_name:
            target = self.targets[0]  # Its earlier lines named no host.
            target.host_name = host_name
        if target is None:
            target = self._add_target(host_name, is_named=is_named)
        self._targets_by_host |= {key: target for key in (host_name, address) if key}
        self.current = target
        return target

    def _add_target(self, host_name: str, *, is_named: bool) -> PingTarget:
        if len(self.targets) == 1 and not self._settings.is_live:
            first = self.targets[0]
            if self._settings.device:
                raise InputError(
                    f"--device names one device, but the output has the targets {first.host_name} and "
                    f"{host_name}; omit --device, or split the file"
                )
            self._context.rename_label(first.label, first.host_name)
            first.label = first.host_name
        is_labelled_by_host = self.targets or (is_named and not self._settings.device)
        self.targets.append(
            PingTarget(host_name, host_name if is_labelled_by_host else self._settings.device_name)
        )
        return self.targets[-1]
