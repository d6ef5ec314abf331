"""TOML parsing and validation error formatting, shared by the daemon, the command line and the twin."""
