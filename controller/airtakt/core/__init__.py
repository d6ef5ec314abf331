"""Availability, features and sensor power computed from raw telemetry. Uses no clock and no I/O."""
