"""Flower integration: `server.PlannedGrid` for the ServerApp, `client.PlannedClientApp` for the nodes.

Nothing is imported here, because a SuperNode imports the client module again for every message.
"""
