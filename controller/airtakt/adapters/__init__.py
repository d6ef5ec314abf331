"""Adapters for external systems: RAN metrics, packet traces, recordings and Flower."""
