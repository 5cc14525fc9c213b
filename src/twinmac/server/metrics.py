"""What `/metrics` gives Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from twinmac.devices.backends import CYCLES_SOURCES
from twinmac.server.engine import Engine
from twinmac.spec.layout import PAGE_SLOTS


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        own = {"namespace": "twinmac", "registry": self.registry}
        self.requests = Counter("requests", "For answers", ["status"], **own)
        self.tokens = Counter("tokens", "Of those requests", ["kind"], **own)
        buckets = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
        self.first_token = Histogram(
            "first_token_seconds", "From the request", buckets=buckets, **own
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)  # pyright: ignore[reportArgumentType]

    def collect(self) -> Iterator[Metric]:
        engine, scheduler = self._engine, self._engine.model.scheduler
        usage, pool = scheduler.usage, scheduler.planner.pool
        cycles = CounterMetricFamily(
            "twinmac_npu_cycles", "From doorbell to interrupt", labels=["source"]
        )
        cycles.add_metric([CYCLES_SOURCES.get(engine.model.backend, "none")], usage.cycles)
        yield cycles
        figures: list[tuple[Callable[..., Metric], str, str, float]] = [
            (CounterMetricFamily, "passes", "Runs of a program", usage.passes),
            (CounterMetricFamily, "ddr_bytes", "Read and written", usage.ddr_bytes),
            (CounterMetricFamily, "device_faults", "Each failed all answers", engine.faults),
            (GaugeMetricFamily, "answers", "Being written, or waiting", engine.answers),
            (GaugeMetricFamily, "pool_tokens", "The KV pool's size", pool.size * PAGE_SLOTS),
            (
                GaugeMetricFamily,
                "pool_free_tokens",
                "Of those, held by no answer",
                pool.free * PAGE_SLOTS,
            ),
        ]
        for kind, name, meaning, value in figures:
            yield kind(f"twinmac_{name}", meaning, value=value)
