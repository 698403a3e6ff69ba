import gc
import os

import pytest
import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# No test may find another's reference, or the user's. Those of the cache name a folder of their own.
os.environ["QUANTSERVE_REFERENCE_CACHE"] = "off"


def pytest_sessionstart():
    gc.disable()


def pytest_collection_finish():
    """The tests import millions of objects, and each full collection would take a second to walk them."""
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def reused_rank_launcher():
    """Every engine with plain-process ranks forks them from one helper, which imports torch only once."""
    from quantserve.ranks import start
    from quantserve.ranks.launcher import ProcessLauncher

    helpers = []

    class Borrowed:
        def start(self, job):
            if not helpers:
                helpers.append(ProcessLauncher())
            helpers[0].start(job)

        def check(self):
            helpers[0].check()

        def stop(self):
            pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "ProcessLauncher", Borrowed)
        yield
    for helper in helpers:
        helper.stop()
