"""All that a replica asks of its engine, which may be in another process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, Protocol

from quantserve.engine.messages import TokenEngine
from quantserve.engine.ranks import Arguments, RankCalls, Reply


class EngineControl(TokenEngine, Protocol):
    """Each call comes after the requests and cancellations that its thread has sent."""

    @property
    def stalled_seconds(self) -> float: ...

    def wait_until_idle(self) -> None:
        """Returns once no step is in flight. A cancelled request's last one may be."""

    def call_ranks(
        self,
        method: Callable[Concatenate[RankCalls, Arguments], Reply],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> list[Reply]:
        """As `Ranks.call`, while requests run. They wait for it, so it must be quick."""

    def resize_adapters(self, slots: int) -> None: ...

    def forget_adapter(self, key: str) -> None: ...

    def restart_stats(self) -> None: ...

    def close(self) -> None: ...
