"""Conversion between protobuf messages and core types, and the typed clients."""
