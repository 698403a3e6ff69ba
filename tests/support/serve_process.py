"""The real `quantserve serve`, on free ports."""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.forked_command import ForkedCommand
from tests.support.scripted import eventually


@contextlib.contextmanager
def serve_process(*arguments, env=None):
    """With an `env` it starts from nothing, since imports may read that. Otherwise it is forked, which is quicker."""
    words = ["serve", *map(str, arguments), "--port", "0", "--grpc-port", "0"]
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name).read_text
        if env is None:
            process = ForkedCommand(words, output.name)
        else:
            command = [sys.executable, "-m", "quantserve", *words]
            process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
        try:
            eventually(lambda: "Ready in" in log() or process.poll() is not None, 300)
            ready = re.search(r"at (http://\S+)/v1, and gRPC on port (\d+)", log())
            assert ready, log()
            with httpx.Client(base_url=ready[1], timeout=120) as http:
                yield SimpleNamespace(url=ready[1], target=f"127.0.0.1:{ready[2]}", http=http, process=process, log=log)
        finally:
            process.terminate()
            process.wait(60)


def metric(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    [value] = [sample.value for family in families for sample in family.samples if sample.name == name]
    return value
