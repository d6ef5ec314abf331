"""Fits a scenario to what a site recorded."""

from airtakt_twin.calibration.data import CalibrationData
from airtakt_twin.calibration.fit import Calibration, calibrate_scenario

__all__ = ["Calibration", "CalibrationData", "calibrate_scenario"]
