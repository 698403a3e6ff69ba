"""The base of everything that is read from, or written to, Kubernetes' camelCase JSON."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from quantserve.kube import Object


class Record(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)

    def to_json(self) -> Object:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
