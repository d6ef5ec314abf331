"""Client permissions."""

from enum import StrEnum


class Permission(StrEnum):
    """A value of a client's `rights` list. No permission implies another."""

    READ = "read"
    REPORT = "report"
    ADMIN = "admin"
