"""An active latency probe: a STAMP sender and reflector (RFC 8762, unauthenticated mode), for Linux."""
