from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest

from quantserve.api.http.exposition import Exposition


def test_every_scrape_equals_the_librarys_as_values_and_series_change():
    disable_created_metrics()
    registry = CollectorRegistry()
    count = Counter("a:count", "100% of\nthem", ["name"], registry=registry)
    seconds = Histogram("seconds", "", ["name"], registry=registry)
    level = Gauge("level", "", registry=registry)
    exposition = Exposition(registry)
    for name, value in [("a", 1), ("a", 0.1), ('50%s "é"\n\u2028 x', 1e17), ("b", float("inf"))]:
        assert exposition.render() == generate_latest(registry)
        count.labels(name).inc(value)
        seconds.labels(name).observe(value)
        level.set(-value)
        assert exposition.render() == generate_latest(registry)
        count.remove(name)
