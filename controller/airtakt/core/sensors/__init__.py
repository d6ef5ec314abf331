"""Sensor power and age of information.

Equation numbers are those of Liu and Bennis, "Federated Learning with Correlated Data: Taming the Tail
for Age-Optimal Industrial IoT". `fleet.Fleet` is the entry point.
"""
