"""A site's events as one Arrow IPC stream, which any data-frame library can read."""

from airtakt.adapters.recording.reader import read_events
from airtakt.adapters.recording.recorder import Recorder

__all__ = ["Recorder", "read_events"]
