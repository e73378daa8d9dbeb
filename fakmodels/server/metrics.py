"""What /metrics shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ..generation import Engine

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.errors = Counter("fakmodels_errors", "Requests that got an error", ["status"], registry=self.registry)
        self.answers = Counter("fakmodels_answers", "Answers, by what ended them", ["finish"], registry=self.registry)
        self.first_token = self._histogram("first_token", "Time from joining the queue to an answer's first token")
        self.whole_answer = self._histogram("answer", "Time from joining the queue to an answer's end")

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"fakmodels_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        """What the engine counts itself."""
        engine = self._engine
        stats = engine.stats
        yield GaugeMetricFamily("fakmodels_running", "Answers in the batch", engine.running)
        yield GaugeMetricFamily("fakmodels_waiting", "Answers in the queue", engine.waiting)
        yield GaugeMetricFamily("fakmodels_cache_bytes", "Memory of the keys and values", engine.cache_nbytes)
        yield CounterMetricFamily("fakmodels_prompt_tokens", "Prompt tokens that were read", stats.prompt_tokens)
        yield CounterMetricFamily("fakmodels_cached_tokens", "Prompt tokens found in the cache", stats.cached_tokens)
        yield CounterMetricFamily("fakmodels_generated_tokens", "New tokens", stats.new_tokens)
        yield CounterMetricFamily("fakmodels_drafted_tokens", "Tokens that speculation proposed", stats.drafted)
        yield CounterMetricFamily("fakmodels_accepted_tokens", "Proposed tokens that were kept", stats.accepted)
