"""A device on which a kernel's fault is sticky, as CUDA's are."""

from dataclasses import dataclass, field

import pytest
import torch

from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.cuda.choices import choices_file
from quantserve_kernels.cuda.gpu import Gpu
from quantserve_kernels.cuda.guard import SETTING, Guard
from quantserve_kernels.ops import Unusable
from tests.support.gpu_inputs import SCHEMES, random_weight, whole_members

ILLEGAL_ADDRESS = "CUDA error: an illegal memory access was encountered\nSearch for `cudaErrorIllegalAddress'"


@dataclass(frozen=True)
class Fragile(Gpu):
    """The first launch of a tile of 16 rows spoils it."""

    error: str = ILLEGAL_ADDRESS
    spoiled: list = field(default_factory=list)

    def launch(self, kernel, grid, *args, **constants):
        if kernel.__name__.startswith("_multiply") and constants["ROWS"] == 16:
            self.spoiled.append(True)
        if self.spoiled:
            raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
        super().launch(kernel, grid, *args, **constants)

    def synchronize(self):
        if self.spoiled:
            raise RuntimeError(self.error)


@pytest.fixture
def start(ops, monkeypatch):
    """Loads a weight in a new process, so to speak, and gives the kernel that was chosen for one row."""
    monkeypatch.setattr(Guard, "_synchronize", lambda guard: guard._gpu.synchronize())

    def start(is_grouped=False, **fault):
        fresh = TritonOps(ops.device, ops.dtype, Fragile(**vars(ops.gpu), **fault))
        weight = random_weight(SCHEMES["int4"], 16, 128)
        if is_grouped:
            (bank,) = fresh.pack_group(whole_members([weight]), weight.shape).banks
            fresh.bank_selector.check()
            grouping = fresh.group_choices(torch.zeros(1, 1, dtype=torch.int32, device=ops.device), 1)
            return f"grouped tile {fresh.bank_selector.choose(bank, grouping)[0].rows}"
        packed = fresh.pack_head(weight, may_round=False)
        fresh.selector.measure(1, choices_file(fresh.gpu), budget_seconds=0)
        return fresh.selector.method(packed, 1).name.partition(",")[0]

    return start


@pytest.mark.parametrize(("is_grouped", "kernel"), [(False, "tile"), (True, "grouped tile")])
def test_the_next_start_skips_a_kernel_that_faulted(start, caplog, is_grouped, kernel):
    with pytest.raises(Unusable, match=f"'{kernel} 16' faulted .*illegal memory access.* next start skips it"):
        start(is_grouped)
    assert "Dropped" not in caplog.text  # no other kernel is blamed
    assert start(is_grouped) in (f"{kernel} 32", f"{kernel} 64")
    assert f"Skipping kernel '{kernel} 16'" in caplog.text


def test_a_fault_that_cannot_be_kept_names_the_setting(start, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(Unusable, match=f"Start again with {SETTING}='tile 16'"):
        start()
    monkeypatch.setenv(SETTING, "tile 16")
    assert start() in ("tile 32", "tile 64")


def test_no_kernel_is_blamed_for_broken_hardware(start):
    for _ in range(2):
        with pytest.raises(Unusable, match=r"stopped working .*ECC"):
            start(error="CUDA error: uncorrectable ECC error encountered")


def test_the_setting_excludes_every_tile_or_is_refused(start, monkeypatch):
    monkeypatch.setenv(SETTING, " tile, humming,")
    assert start() == "dequantize"
    monkeypatch.setenv(SETTING, "tile,dequantize")
    with pytest.raises(Unusable, match=f"No kernel multiplies .*{SETTING}"):
        start()
    monkeypatch.setenv(SETTING, "tile 17")
    with pytest.raises(Unusable, match="'tile 17', which is no kernel"):
        start()
