"""The journal, snapshots and migrations."""
