"""Structured logging to standard error, one line per event. Both renderers escape user input."""

import logging
import sys

import structlog


def configure_logs(level: str) -> None:
    """Log events of at least `level`: human-readable on a terminal, otherwise as JSON."""
    renderer = (
        structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=structlog.dev.plain_traceback)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=lambda: _StderrLogger(),
        cache_logger_on_first_use=True,
    )


class _StderrLogger:
    """Ignores write errors, such as a full disk, so that logging cannot fail an RPC."""

    def write_line(self, line: str) -> None:
        """Write `line` to standard error and flush."""
        try:
            print(line, file=sys.stderr, flush=True)
        except OSError:
            return

    debug = info = warning = error = critical = msg = write_line
