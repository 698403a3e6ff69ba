"""Each image, and a bare GPU machine, lacks some packages. What runs there must not import them."""

import subprocess
import sys

from tests.support.fixtures import TINY

WITHOUT = """
import importlib, pkgutil, sys

sys.modules.update(dict.fromkeys({missing!r}))

def import_all(*packages):
    for package in map(importlib.import_module, packages):
        for module in pkgutil.walk_packages(getattr(package, "__path__", []), package.__name__ + "."):
            importlib.import_module(module.name)
"""


def run_without(missing, code):
    subprocess.run([sys.executable, "-c", WITHOUT.format(missing=missing.split()) + code], check=True)


def test_the_control_plane_and_the_scheduler_need_no_torch():
    run_without(
        "torch ray triton transformers gguf",
        "import_all('quantserve_operator', 'quantserve.engine', 'quantserve.ranks.remote', "
        "*(f'quantserve.{name}' for name in 'api bench checkpoint cli gateway text'.split()))",
    )


def test_the_engine_runs_on_a_bare_machine():
    run_without(
        "aiohttp fastapi gguf grpc kubernetes llguidance PIL pydantic pydantic_core ray transformers uvicorn "
        "obstore uvloop quantserve_kernels.cpu._native",
        f"from quantserve import Engine\nassert Engine({str(TINY / 'ct-w4a16')!r}).generate([[1]])[0].token_ids",
    )
