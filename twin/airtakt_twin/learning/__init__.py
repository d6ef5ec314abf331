"""Federated training in which the twin determines which updates arrive, and when."""
