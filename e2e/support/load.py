"""Steady streaming load, which notes every request that does not come back whole."""

import threading

import httpx
from prometheus_client.parser import text_string_to_metric_families

from e2e.support.cluster import NAMESPACE, wait_for

TOKENS = 100


def gateway_total(release, model, metric):
    return sum(
        sample.value
        for pod in release.pods("gateway")
        for family in text_string_to_metric_families(httpx.get(f"http://{pod['status']['podIP']}:9090/metrics").text)
        for sample in family.samples
        if sample.name == f"quantserve_gateway_{metric}" and sample.labels["model"] == f"{model}@{NAMESPACE}"
    )


class Load:
    """Use it as a context manager: on leaving, it asserts that no request was lost."""

    def __init__(self, client, model, streams=3, pause=0.1):
        self._client = client
        self._model = model
        self._pause = pause  # leaves some of a small machine to the pods that are starting
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._stream_on) for _ in range(streams)]
        self.answers = []
        self.failures = []

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, error, *_):
        try:
            if error is None:
                self.check()
        finally:
            self._stop.set()
            for thread in self._threads:
                thread.join()
        assert error or not self.failures, self.failures

    def check(self):
        """Waits until more answers have come, and asserts that none has failed so far."""
        enough = len(self.answers) + 2 * len(self._threads)
        wait_for("more answers", lambda: self.failures or len(self.answers) >= enough)
        assert not self.failures

    def _stream_on(self):
        while not self._stop.wait(self._pause):
            try:
                self.answers.append(self._stream())
            except Exception as error:
                self.failures.append(repr(error))

    def _stream(self):
        *chunks, last = self._client.completions.create(
            model=self._model,
            prompt=[1, 17, 42],
            max_tokens=TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", TOKENS)
        return "".join(chunk.choices[0].text for chunk in chunks)
