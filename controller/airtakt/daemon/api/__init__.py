"""RPC routing, handlers and status."""
