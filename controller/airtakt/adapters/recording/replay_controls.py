"""Replays holds and maintenance windows in event order, independently of the replay speed."""

from dataclasses import replace

from airtakt.core.controls import Controls
from airtakt.core.telemetry import MAX_DURATION_S
from airtakt.wire.client import Client

REASON = "replay"


class ControlReplayer:
    """Sets each recorded control until the event that ends it, or until `close`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._applied = Controls()

    def apply_controls(self, controls: Controls) -> None:
        """Send the difference between `controls` and the previous event."""
        client, previous = self._client, self._applied
        if controls.hold and not previous.hold and client.status().sites[0].controls.HasField("hold"):
            controls = replace(controls, hold=None)  # An operator's hold is neither replaced nor ended.
        self._applied = controls
        if (hold := controls.hold) and hold != previous.hold:
            client.hold_training(hold.end_s and max(hold.end_s - controls.time_s, 1.0), REASON)
        elif previous.hold and not hold:
            client.resume_training()
        old_devices, devices = previous.devices_in_maintenance, controls.devices_in_maintenance
        if devices == old_devices:
            return
        if old_devices is None or (old_devices := old_devices - (devices or set())):
            client.end_maintenance(old_devices or ())
        if devices is None or (devices := devices & {device.name for device in client.devices()}):
            client.schedule_maintenance(MAX_DURATION_S, devices or (), reason=REASON)

    def close(self) -> None:
        """Remove the controls that the replay has set."""
        self.apply_controls(Controls())
