"""Prometheus' text format, cheaply: routers scrape it every 50 ms, on the loop that also writes the streams."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString


class Exposition:
    """Escaping names and labels is most of the work, so it is done again only when a family's series change."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._forms: dict[str, _Form] = {}

    def render(self) -> bytes:
        pieces = []
        for family in self._registry.collect():
            form = self._forms.get(family.name)
            if form is None or form.series != _series(family):
                form = self._forms[family.name] = _Form(family)
            pieces.append(form.text % tuple([floatToGoString(sample.value) for sample in family.samples]))
        return "".join(pieces).encode()


class _Form:
    """A family as the library writes it, with a blank for each value."""

    def __init__(self, family: Metric) -> None:
        self._family = family
        self.series = _series(family)
        lines = generate_latest(self).decode().replace("%", "%%").split("\n")[:-1]
        self.text = "".join(f"{line}\n" if line[0] == "#" else f"{line.rpartition(' ')[0]} %s\n" for line in lines)

    def collect(self) -> list[Metric]:
        return [self._family]


def _series(family: Metric) -> list[object]:
    return [sample[:2] for sample in family.samples]
