"""A rank on GPU 0 that calls NCCL and the CUDA driver directly, with no framework between.

Ranks meet through files in the working directory.
"""

import os
import sys
import time
from ctypes import CDLL, Structure, byref, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from pathlib import Path
from typing import NoReturn

POLL_SECONDS = 0.01
CU_STREAM_NON_BLOCKING, CUDA_ERROR_NOT_READY = 1, 600


class UniqueId(Structure):
    _fields_ = (("internal", c_ubyte * 128),)


def say(line: str) -> None:
    """One write, so that the lines of two processes do not mix."""
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def fail(why: str) -> NoReturn:
    """Skips the libraries' exit handlers, which may wait for a kernel that never ends."""
    say(f"FAILED: process {os.environ['RANK']}: {why}")
    os._exit(1)


def call(library: CDLL, function: str, *arguments: object) -> None:
    if code := library[function](*arguments):
        fail(f"{function} returned {code}")


def post(name: str, content: bytes = b"") -> None:
    Path(f"{name}.part").write_bytes(content)
    Path(f"{name}.part").rename(name)


def collect(name: str) -> bytes:
    while not Path(name).exists():
        time.sleep(POLL_SECONDS)
    return Path(name).read_bytes()


class BareRank:
    """A stream, and one communicator of two ranks at a time."""

    def __init__(self) -> None:
        self.cuda, self.nccl = CDLL("libcuda.so.1"), CDLL("libnccl.so.2")
        self.stream, self.comm = c_void_p(), c_void_p()
        device, context = c_int(), c_void_p()
        call(self.cuda, "cuInit", 0)
        call(self.cuda, "cuDeviceGet", byref(device), 0)
        call(self.cuda, "cuDevicePrimaryCtxRetain", byref(context), device)
        call(self.cuda, "cuCtxSetCurrent", context)
        call(self.cuda, "cuStreamCreate", byref(self.stream), CU_STREAM_NON_BLOCKING)

    def allocate(self, size: int) -> int:
        address = c_uint64()
        call(self.cuda, "cuMemAlloc_v2", byref(address), c_size_t(size))
        return address.value

    def upload(self, address: int, data: bytes) -> None:
        call(self.cuda, "cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))
        # A copy from pageable memory may return before it has landed.
        call(self.cuda, "cuCtxSynchronize")

    def download(self, address: int, size: int) -> bytes:
        found = (c_ubyte * size)()
        call(self.cuda, "cuMemcpyDtoH_v2", found, c_uint64(address), c_size_t(size))
        return bytes(found)

    def join(self, name: str, rank: int) -> None:
        """Makes the communicator of the two ranks that give that name."""
        if rank == 0:
            unique = UniqueId()
            call(self.nccl, "ncclGetUniqueId", byref(unique))
            post(f"id-{name}", bytes(unique))
        unique = UniqueId.from_buffer_copy(collect(f"id-{name}"))
        call(self.nccl, "ncclCommInitRank", byref(self.comm), 2, unique, rank)

    def async_error(self) -> int:
        error = c_int()
        call(self.nccl, "ncclCommGetAsyncError", self.comm, byref(error))
        return error.value

    def is_busy(self) -> bool:
        code: int = self.cuda.cuStreamQuery(self.stream)
        if code not in (0, CUDA_ERROR_NOT_READY):
            fail(f"cuStreamQuery returned {code}")
        return code == CUDA_ERROR_NOT_READY

    def wait(self, what: str) -> None:
        while self.is_busy():
            if error := self.async_error():
                fail(f"async error {error} in {what}")
            time.sleep(POLL_SECONDS)
