"""Identification of devices: the join of RAN reports with the core, and registration in the inventory."""
