"""What the image scripts ask of a builder. Building for real takes minutes and a base image."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]


@pytest.fixture
def build(tmp_path):
    """A docker client without an engine, and a buildah that prints its arguments."""
    for name, script in {"docker": "exit 1", "podman": "exit 1", "buildah": 'echo buildah "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def build(action, **variables):
        variables["PATH"] = f"{tmp_path}:/usr/bin:/bin"
        return subprocess.run([ROOT / "images/build.sh", action], env=variables, capture_output=True, text=True)

    return build


def test_push_builds_pushes_and_prints_the_helm_command(build):
    said = build("push", REGISTRY="example.com/team/", TAG="7", BASE_IMAGE="base").stdout
    for target in ("control", "cpu", "cuda"):
        image = f"example.com/team/quantserve-{target}:7"
        assert f"--build-arg BASE_IMAGE=base --target {target} --tag={image} .\nbuildah push {image}\n" in said
    assert "--set image.registry=example.com/team --set-string image.tag=7" in said


@pytest.mark.parametrize("variable", ["TORCH_CPU_INDEX", "TORCH_CUDA_INDEX"])
def test_an_index_for_torch_reaches_pip(build, variable):
    assert f"--build-arg {variable}=index " in build("build", **{variable: "index"}).stdout
    assert re.search(rf"ARG {variable}\n[\s\S]*--extra-index-url \${variable}", (ROOT / "Dockerfile").read_text())


def test_the_default_tag_names_the_commit_and_the_charts_default_exists_too(build):
    said = build("push", REGISTRY="r", TARGETS="cpu").stdout
    unique, plain = re.findall(r"push r/quantserve-cpu:(.*)", said)
    assert plain == version("quantserve") and unique.startswith(f"{plain}-") and f"image.tag={unique}\n" in said


@pytest.mark.parametrize(("variables", "remedy"), [({}, "REGISTRY="), ({"REGISTRY": "a", "TARGETS": "gpu"}, "cuda")])
def test_a_mistake_is_named_before_anything_is_built(build, variables, remedy):
    result = build("push", **variables)
    assert (result.returncode, result.stdout) == (1, "")
    assert remedy in result.stderr


def test_requirements_leave_out_what_is_named():
    def names(*flags):
        return set(subprocess.check_output([sys.executable, "images/requirements.py", *flags], cwd=ROOT).splitlines())

    assert sorted(line[:3] for line in names() - names("--without", "torch", "ray")) == [b"ray", b"tor"]


def test_no_dependency_may_rise_to_a_major_version_that_was_not_tested():
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        needed = Requirement(line)
        if needed.name == "certifi":  # its version is a date, and a cap would keep revoked roots
            continue
        tested = Version(version(needed.name))
        assert tested in needed.specifier and str(tested.major + 1) not in needed.specifier, line
