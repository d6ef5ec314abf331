"""Callback types through which workflows report progress. Workflows never print."""

from collections.abc import Callable
from contextlib import AbstractContextManager

ProgressCallback = Callable[[float, float], None]
"""Receives the completed and the total amount of work, in the same arbitrary unit."""

ProgressFactory = Callable[[str], AbstractContextManager[ProgressCallback]]
"""Receives the description of a stage and returns a context that spans the stage."""

MessageCallback = Callable[[str], None]
"""Receives a one-line status message."""
