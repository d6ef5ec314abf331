"""Text output of holds and maintenance windows."""

from datetime import datetime
from typing import Any


def format_hold(hold: dict[str, Any]) -> str:
    """Describe a converted `TrainingHold` message."""
    end = "`airtakt resume`" if hold["end_s"] is None else _format_time(hold["end_s"])
    return f"training is held since {_format_time(hold['start_s'])} until {end}{_format_reason(hold)}"


def format_window(window: dict[str, Any]) -> str:
    """Describe a converted `Maintenance` message."""
    state = "is in maintenance since" if window["active"] else "has maintenance scheduled from"
    return (
        f"{window['device'] or 'the whole site'} {state} {_format_time(window['start_s'])} "
        f"until {_format_time(window['end_s'])}{_format_reason(window)}"
    )


def _format_time(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s).astimezone().isoformat(" ", "seconds")


def _format_reason(control: dict[str, Any]) -> str:
    return f" ({control['reason']})" if control["reason"] else ""
