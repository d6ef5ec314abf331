"""Transports, format detection, ordering and batching of input."""
