"""Prometheus collectors, exposition and the HTTP listener."""
