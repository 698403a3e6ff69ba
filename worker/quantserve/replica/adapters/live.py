"""Bring the adapters that are served in line with those that are wanted, on a thread beside the streams."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from quantserve.checkpoint import fetch_checkpoint
from quantserve.engine.adapter_calls import new_key
from quantserve.errors import CheckpointError, QuantServeError, RankFailure, VerificationError
from quantserve.heap import trim_heap
from quantserve.plan.adapter_text import AdapterText
from quantserve.plan.adapters import about_adapter, folded, match_adapter
from quantserve.replica.adapters.fetch import open_wanted
from quantserve.replica.adapters.wanted import Wanted
from quantserve.replica.verification.adapters import AdapterChecker
from quantserve.replica.verification.report import Finding, Report

if TYPE_CHECKING:
    from quantserve.replica.replica import Replica

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 60.0
_TICK_SECONDS = 0.5  # between two looks for a retry that is due, or a version whose last request has ended
_OUTAGES = ("hub_unreachable", "store_unreachable")
_MESSAGE_CHARACTERS = 1000


@dataclass(kw_only=True, eq=False)
class _Load:
    """What has become of one entry of the file."""

    wanted: Wanted
    key: str
    state: Literal["loading", "ready", "refused"] = "loading"
    version: str | None = None
    text: AdapterText | None = None
    error: QuantServeError | None = None
    retry_seconds: float = 0.0
    due: float = 0.0

    def answers(self, wanted: Wanted) -> bool:
        """An entry that has only gained the version that this load found is still the same."""
        own = self.wanted
        is_same_source = (own.id, own.source, own.revision) == (wanted.id, wanted.source, wanted.revision)
        if self.version is None:  # its pin may be why it has found none
            return is_same_source and wanted.version == own.version
        return is_same_source and wanted.version in (None, self.version)


class LiveAdapters:
    def __init__(self, replica: Replica, served_names: Collection[str]) -> None:
        self._plan = replica.plan
        self._variants = replica.variants
        self._texts = replica.adapter_texts
        self._pool = replica.adapter_pool
        self._pool.is_serving = True
        self._checker = AdapterChecker(replica.plan, self._pool, replica.engine, replica.tokenizer)
        self._taken_names = {*served_names, *replica.plan.adapters}
        self._lock = threading.Lock()  # over the next three, and the loads in them
        self._loads: dict[str, _Load] = {}  # by name, for the entries as last read
        self._served: dict[str, _Load] = {}  # by name. An older load, until its replacement is ready
        self._retired: list[_Load] = []  # which the ranks keep until their last requests have ended
        self._news = threading.Event()
        self._is_stopped = False
        threading.Thread(target=self._run, name="live-adapters", daemon=True).start()

    def want(self, entries: Sequence[Wanted]) -> None:
        """Returns at once. From then on, an adapter that is not among them takes no new request."""
        with self._lock:
            loads = {each.name: self._load_for(each) for each in entries}
            for name in self._loads.keys() - loads.keys() - self._taken_names:
                self._variants.remove(name)
                if name in self._served:
                    self._retired.append(self._served.pop(name))
                    log.info("The adapter %s is removed.", name)
            self._loads = loads
            for load in loads.values():
                self._explain(load)
        self._news.set()

    def status(self) -> list[dict[str, Any]]:
        with self._lock:
            return [
                {
                    "name": name,
                    "id": load.wanted.id,
                    "state": load.state,
                    "version": load.version,
                    "reason": load.error and _reason(load.error),
                    "message": load.error and str(load.error)[:_MESSAGE_CHARACTERS],
                }
                for name, load in self._loads.items()
            ]

    def stop(self) -> None:
        """Begin no more loads."""
        self._is_stopped = True
        self._news.set()

    def _load_for(self, wanted: Wanted) -> _Load:
        for load in (self._served.get(wanted.name), self._loads.get(wanted.name)):
            if load and load.answers(wanted):
                load.wanted = wanted
                return load
        return _Load(wanted=wanted, key=new_key(wanted.name))

    def _explain(self, load: _Load) -> None:
        """Tell a client that asks for it why it is not served."""
        name = load.wanted.name
        if self._loads.get(name) is not load or name in self._served or name in self._taken_names:
            return
        if load.state == "refused":
            self._variants.withhold(name, str(load.error))
        else:
            self._variants.withhold(name, f"It is still loading. {load.error or 'Try again shortly.'}")

    def _run(self) -> None:
        try:
            while not self._is_stopped:
                self._news.clear()
                self._drop_retired()
                if due := self._due():
                    self._admit(due)
                    trim_heap()
                else:
                    self._news.wait(_TICK_SECONDS)
        except RankFailure:
            pass  # the replica is ending, and says why

    def _due(self) -> list[_Load]:
        """Those that have not failed yet go first."""
        now = time.monotonic()
        with self._lock:
            due = [load for load in self._loads.values() if load.state == "loading" and load.due <= now]
        return sorted(due, key=lambda load: load.due)

    def _admit(self, due: Sequence[_Load]) -> None:
        """Several share one pass of the reference."""
        added = []
        for load in due[: self._checker.batch_size()]:
            if self._is_stopped or not self._is_wanted(load):
                continue
            try:
                self._add(load)
                added.append(load)
            except Exception as error:
                self._fail(load, error)
                if load.state == "loading":  # an outage, which the next would wait for too
                    break
        self._verify(added)

    def _add(self, load: _Load) -> None:
        wanted = load.wanted
        if wanted.name in self._taken_names:
            message = "The model, or one of its --lora-modules, has this name. Choose another."
            raise CheckpointError.of("name_taken", message)
        if self._plan.pooling:
            message = f"A model that {self._plan.task}s takes no adapter. Merge it into the model with PEFT."
            raise CheckpointError.of("unsupported_adapter", message)
        checkpoint, load.version = open_wanted(wanted, load.version)
        adapter, warnings = match_adapter(self._plan, checkpoint)
        warnings += fetch_checkpoint(checkpoint)
        for warning in about_adapter(wanted.name, warnings):
            log.warning("%s", warning.message)
        load.text = self._texts.read(adapter)
        self._pool.add(load.key, adapter)

    def _verify(self, loads: Sequence[_Load]) -> None:
        try:
            findings = self._checker.check([load.key for load in loads]) if self._plan.options.verify else {}
        except Exception as error:
            if len(loads) == 1:
                self._fail(loads[0], error)
                self._pool.remove(loads[0].key)
            else:  # so that only the one at fault is refused
                for load in loads:
                    self._verify([load])
            return
        for load in loads:
            self._act_on(load, findings.get(load.key))

    def _act_on(self, load: _Load, finding: Finding | None) -> None:
        if finding is not None:
            Report([finding]).log()
            if finding.outcome == "failed" and not self._plan.options.verify_warn_only:
                self._fail(load, VerificationError(f"It failed verification. {finding.detail}"))
                self._pool.remove(load.key)
                return
        name = load.wanted.name
        with self._lock:
            if self._loads.get(name) is not load:
                self._retired.append(load)
                return
            assert load.text is not None and load.version is not None
            self._variants.serve(name, key=load.key, version=load.version, text=load.text)
            if name in self._served:
                self._retired.append(self._served[name])
            self._served[name] = load
            load.state = "ready"
            load.error = None
        log.info("The adapter %s is served, at version %s.", name, load.version)

    def _fail(self, load: _Load, error: Exception) -> None:
        if isinstance(error, RankFailure):
            raise error
        name = load.wanted.name
        if isinstance(error, CheckpointError):
            error = CheckpointError(folded(error.problems))
        elif not isinstance(error, QuantServeError):
            log.error("Loading the adapter %s failed", name, exc_info=error)
            error = QuantServeError(f"It failed with {type(error).__name__}. The log has more. Please report this.")
        with self._lock:
            load.error = error.with_traceback(None)  # whose frames hold the adapter's headers
            if isinstance(error, CheckpointError) and error.problems[0].code in _OUTAGES:
                load.retry_seconds = min(2 * load.retry_seconds or _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
                load.due = time.monotonic() + load.retry_seconds
                log.warning("The adapter %s is tried again in %.0f s. %s", name, load.retry_seconds, error)
            else:
                load.state = "refused"
                log.error("The adapter %s is refused. %s", name, error)
            self._explain(load)

    def _is_wanted(self, load: _Load) -> bool:
        with self._lock:
            return self._loads.get(load.wanted.name) is load

    def _drop_retired(self) -> None:
        with self._lock:
            unused = [load for load in self._retired if not self._variants.is_in_use(load.key)]
            self._retired = [load for load in self._retired if load not in unused]
        for load in unused:
            self._pool.remove(load.key)


def _reason(error: QuantServeError) -> str:
    if isinstance(error, CheckpointError):
        return error.problems[0].code.title().replace("_", "")
    return error.reason
