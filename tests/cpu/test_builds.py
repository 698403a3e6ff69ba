import subprocess

import pytest

from tests.support.remote_kernels import Build


def test_a_half_written_binary_is_never_run(tmp_path, monkeypatch):
    def link_halfway(command, check):
        with open(command[-1], "w") as output:
            output.write("half")
        raise subprocess.CalledProcessError(1, command)

    monkeypatch.setattr(subprocess, "run", link_halfway)
    for _ in "first worker", "second worker":
        with pytest.raises(subprocess.CalledProcessError):
            Build("portable", ()).command(tmp_path)
    assert not list(tmp_path.iterdir())
