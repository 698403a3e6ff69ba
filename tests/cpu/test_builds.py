import subprocess

import pytest

from tests.support.remote_kernels import BUILDS, HARNESS, SOURCES, Build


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


@pytest.mark.parametrize(("core", "found"), [("neoverse-n1", ["neon", "portable"]), ("cortex-a72", ["portable"])])
def test_an_arm_takes_dot_products_only_if_it_has_them(tmp_path, core, found):
    arm, binary = BUILDS["arm"], tmp_path / "binary"
    arm.skip_if_missing()
    flags = ["-static", "-Wall", "-Werror", "-ffunction-sections", "-Wl,--gc-sections", f"-I{SOURCES}"]
    files = [HARNESS / "instruction_sets.c", SOURCES / "program.c"]
    subprocess.run([arm.compiler, *flags, *files, "-o", binary], check=True)
    assert subprocess.check_output([arm.emulator[0], "-cpu", core, binary], text=True).split() == found


def test_the_portable_kernels_are_valid_for_arm():
    arm = BUILDS["arm"]
    arm.skip_if_missing()
    flags = ["-std=gnu11", "-Wall", "-Werror", "-fsyntax-only"]
    subprocess.run([arm.compiler, *flags, SOURCES / "isa/portable.c"], check=True)
