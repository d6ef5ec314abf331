"""Simulation front ends: rounds, telemetry, sensors, the Gymnasium environment and worker pools."""
