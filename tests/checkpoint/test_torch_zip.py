"""PyTorch's own files, read without torch and without unpickling."""

import os
import random
import zipfile

import pytest
import torch

from quantserve.checkpoint.files import LocalFiles
from quantserve.checkpoint.tensors import read_tensor
from quantserve.checkpoint.torch_zip import read_torch_zip
from quantserve.errors import CheckpointError


def state():
    tensors = torch.nn.Linear(6, 4).state_dict()
    whole = torch.arange(60).view(6, 10)
    views = {"transposed": whole.T, "window": whole[1:4, 2:9:2], "scalar": whole[2, 3], "tail": whole[4:]}
    tensors.update(views, narrow=whole.char(), short=whole.bfloat16(), parameter=torch.nn.Parameter(torch.ones(3)))
    return tensors


def read_all(folder):
    files = LocalFiles(folder)
    return {name: read_tensor(files, info, None, None) for name, info in read_torch_zip(files, "w.pth").items()}


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_equal_what_torch_saved(protocol, tmp_path):
    saved = state()
    torch.save({"model": saved, "step": 3, "notes": [None, 1.5, True]}, tmp_path / "w.pth", pickle_protocol=protocol)
    torch.testing.assert_close(read_all(tmp_path), dict(saved), atol=0, rtol=0)


@pytest.mark.parametrize("protocol", [2, 4])
def test_code_in_a_pickle_is_refused_and_never_run(protocol, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": torch.ones(2), "extra": MakesAFolder()}, tmp_path / "w.pth", pickle_protocol=protocol)
    with pytest.raises(CheckpointError, match=r"mkdir.*could run code"):
        read_all(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "pickled",
    [
        # pickle.Unpickler overflows the C stack while it hashes this key, a tuple nested 300,000 deep.
        pytest.param(b"\x80\x02})" + b"\x85" * 300_000 + b"Ns.", id="deep key"),
        # Each level holds the last one twice, so hashing it would take 2**64 steps.
        pytest.param(b"\x80\x02})" + b"q\x00h\x00\x86" * 64 + b"Ns.", id="doubling key"),
    ],
)
def test_a_pickle_that_needs_no_class_to_do_harm_is_refused(pickled, tmp_path):
    with zipfile.ZipFile(tmp_path / "w.pth", "w") as archive:
        archive.writestr("w/data.pkl", pickled)
    with pytest.raises(CheckpointError, match="its pickle is malformed"):
        read_all(tmp_path)


def test_other_containers_are_refused(tmp_path):
    file = tmp_path / "w.pth"
    torch.save(state(), file, _use_new_zipfile_serialization=False)
    with pytest.raises(CheckpointError, match=r"before 1\.6"):
        read_all(tmp_path)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w/data.pkl", bytes(1000))
    with pytest.raises(CheckpointError, match="compressed"):
        read_all(tmp_path)


def test_a_fuzzed_archive_is_refused_or_readable(tmp_path):
    file, rng, refused = tmp_path / "w.pth", random.Random(0), 0
    torch.save(state(), file)
    intact = file.read_bytes()
    for _ in range(400):
        data = bytearray(intact[: rng.choice([len(intact)] * 9 + [rng.randrange(1, len(intact))])])
        data[rng.randrange(len(data))] = rng.randrange(256)
        file.write_bytes(data)
        try:
            read_torch_zip(LocalFiles(tmp_path), file.name)
        except CheckpointError as error:
            assert file.name in str(error)
            refused += 1
        else:
            read_all(tmp_path)
    assert 70 < refused < 400
