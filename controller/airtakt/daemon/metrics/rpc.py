"""RPC counts and durations."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

DURATION_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class RpcMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.call_count = Counter(
            "airtakt_calls",
            "Completed RPCs, by gRPC status. Each batch of a stream counts as one.",
            ["method", "code"],
            registry=registry,
        )
        self.duration = Histogram(
            "airtakt_call_duration_seconds",
            "Duration of a successful RPC, including persistence, excluding queueing and transport.",
            ["method"],
            buckets=DURATION_BUCKETS_S,
            registry=registry,
        )
        self.open_streams = Gauge("airtakt_open_streams", "Open telemetry streams.", registry=registry)
