"""The `quantserve` command, forked from a helper that has imported it. That saves seconds of each start."""

import multiprocessing
import os
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = "cli.main cli.serve api.thread ranks.local replica.lifecycle replica.replica replica.backend.local"
_CONTEXT.set_forkserver_preload([f"quantserve.{name}" for name in _PRELOADED.split()])


class ForkedCommand:
    """As much of `subprocess.Popen` as the tests use. What it prints goes to the file `log`."""

    def __init__(self, arguments, log):
        self._process = _CONTEXT.Process(target=_run, args=(arguments, log, dict(os.environ)))
        self._process.start()
        self.pid = self._process.pid
        self.terminate = self._process.terminate
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("quantserve", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(arguments, log, env):
    from quantserve.cli.main import main

    with open(log, "ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["quantserve", *arguments]
    main()
