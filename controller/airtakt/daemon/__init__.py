"""The gRPC service, its persistent state and its metrics."""

from importlib.metadata import version

VERSION = version("airtakt")
