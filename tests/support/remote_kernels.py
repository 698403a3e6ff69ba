"""Run the native kernels in another process (tests/cpu/remote.c), built in ways that the extension cannot be."""

import hashlib
import platform
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from quantserve_kernels.cpu.processor import encode_struct

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "kernels/quantserve_kernels/cpu/csrc"
HARNESS = ROOT / "tests/cpu"
SANITIZE = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@dataclass(frozen=True)
class Build:
    isa: str
    flags: tuple[str, ...]
    compiler: str = "gcc"
    emulator: tuple[str, ...] = ()
    needs: str | None = None  # a file

    def skip_if_missing(self) -> None:
        missing = [tool for tool in (self.compiler, *self.emulator[:1]) if not shutil.which(tool)]
        missing += [self.needs] if self.needs and not Path(self.needs).exists() else []
        if missing or (self.isa.startswith("avx") and platform.machine() != "x86_64"):
            pytest.skip(f"needs {', '.join(missing) or 'an x86 machine'}")

    def command(self, cache: Path) -> list[str]:
        """Compile, unless these very sources have been before."""
        self.skip_if_missing()
        texts = [path.read_bytes() for folder in (SOURCES, HARNESS) for path in sorted(folder.rglob("*.[ch]"))]
        binary = cache / hashlib.sha256(repr((self, texts)).encode()).hexdigest()[:16]
        if not binary.exists():
            files = [HARNESS / "remote.c", SOURCES / "pool.c", SOURCES / "program.c", SOURCES / f"isa/{self.isa}.c"]
            flags = ["-std=gnu11", "-ffp-contract=off", "-pthread", f"-I{SOURCES}", f"-DISA={self.isa}_isa"]
            flags += ["-Wall", "-Werror", "-ffunction-sections", "-Wl,--gc-sections", *self.flags]
            # Test workers share the cache, so a binary appears there only when it is whole.
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                subprocess.run([self.compiler, *flags, *files, "-lm", "-o", f"{scratch}/binary"], check=True)
                Path(scratch, "binary").replace(binary)
        return [*self.emulator, str(binary)]


BUILDS = {
    # Graviton 2's and Ampere Altra's core, so that any later instruction is a crash.
    "arm": Build("neon", ("-O1", "-static"), "aarch64-linux-gnu-gcc", ("qemu-aarch64", "-cpu", "neoverse-n1")),
    "sanitized-avx2": Build("avx2", SANITIZE),
    "sanitized-portable": Build("portable", SANITIZE),
    "sanitized-emulated-vnni": Build(
        "avx512_vnni",
        (*SANITIZE, "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", f"-include{HARNESS}/emulated_avx512.h"),
        needs="/usr/include/simde/x86/avx512.h",
    ),
}


class RemoteProcessor:
    """Stands where a Processor does. Each call's tensors are copied to the other process and back."""

    def __init__(self, command: list[str], isa: str):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.prefers_one_run = False
        self.prefers_winograd = isa == "avx512_vnni"
        (self.tile_width,) = struct.unpack("i", self._receive())

    def structs(self, fields):
        array = torch.zeros(sum(map(len, fields)), dtype=torch.int64)
        array.fields = [field for one in fields for field in one]
        return array

    def call(self, call):
        # An array of structs holds addresses, so it is written once they are known.
        arrays = [tensor for tensor in call.tensors() if hasattr(tensor, "fields")]
        tensors = call.tensors() + [field for array in arrays for field in array.fields if torch.is_tensor(field)]
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        buffers = [torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for storage in storages.values()]
        self._send(struct.pack(f"{len(buffers)}q", *map(len, buffers)))
        remote = dict(zip(storages, memoryview(self._receive()).cast("q"), strict=True))

        def address(tensor):
            return remote[tensor.untyped_storage().data_ptr()] + tensor.storage_offset() * tensor.itemsize

        for array in arrays:
            memoryview(array.numpy()).cast("B")[:] = encode_struct(array.fields, address)
        self.process.stdin.writelines(buffers)
        self._send(call.encode(address))
        fault = self._receive()
        for buffer in buffers:
            memoryview(buffer)[:] = self._receive()
        if fault:
            raise RuntimeError(fault.decode())

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def _send(self, message: bytes):
        self.process.stdin.write(struct.pack("q", len(message)) + message)
        self.process.stdin.flush()

    def _receive(self) -> bytes:
        header = self.process.stdout.read(8)
        assert header, "the kernels crashed; their report is on stderr"
        return self.process.stdout.read(*struct.unpack("q", header))
