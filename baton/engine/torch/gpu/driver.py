"""The few calls of CUDA's driver that torch lacks: memory that other processes can map, copies by address, a stream."""

import ctypes
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import cache

_OUT_OF_MEMORY = 2
_LAZY_PEER_ACCESS = 1
_NON_BLOCKING = 1  # a stream that neither waits for the default stream nor holds it up
_PAGE_BYTES = 2**21  # a smaller allocation would share its handle with its neighbours

Copy = tuple[int, int, int]  # target address, source address, bytes


class DriverError(RuntimeError):
    pass


class _Handle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p()
        _library().cuGetErrorName(status, byref(text))
        raise (MemoryError if status == _OUT_OF_MEMORY else DriverError)(f"{name}: {(text.value or b'').decode()}")


@cache
def _context(gpu: int) -> c_void_p:
    """The context that torch uses too."""
    device = ctypes.c_int()
    context = c_void_p()
    _call("cuDeviceGet", byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextmanager
def _on(gpu: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _context(gpu))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _release(gpu: int, name: str, address: int) -> None:
    with suppress(DriverError), _on(gpu):  # after a GPU has failed, every call does
        _call(name, c_uint64(address))


class DeviceMemory:
    """An allocation of its own, outside torch's cache. It is freed with this object, which a tensor of it keeps."""

    def __init__(self, gpu: int, num_bytes: int) -> None:
        address = c_uint64()
        handle = _Handle()
        self.handle: bytes | None = None  # some systems, such as WSL, cannot share memory
        with _on(gpu):
            _call("cuMemAlloc_v2", byref(address), c_size_t(-(-num_bytes // _PAGE_BYTES) * _PAGE_BYTES))
            weakref.finalize(self, _release, gpu, "cuMemFree_v2", address.value).atexit = False
            with suppress(DriverError):
                _call("cuIpcGetMemHandle", byref(handle), address)
                self.handle = bytes(handle)
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }


class Mapping:
    """Another process's `DeviceMemory`, as a GPU of this process sees it. That memory lives while this object does."""

    def __init__(self, gpu: int, handle: bytes) -> None:
        address = c_uint64()
        size = c_size_t()
        with _on(gpu):
            _call("cuIpcOpenMemHandle_v2", byref(address), _Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
            weakref.finalize(self, _release, gpu, "cuIpcCloseMemHandle", address.value).atexit = False
            _call("cuMemGetAddressRange_v2", None, byref(size), address)
        self.address = address.value
        self.num_bytes = size.value


@cache
def reserved_stream(gpu: int) -> int:
    """Return a stream outside torch's pool. That pool hands out 32 streams in turn, so two users can get the same one.

    It lasts as long as the process, because torch's allocators go on referring to it.
    """
    stream = c_void_p()
    with _on(gpu):
        _call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    assert stream.value
    return stream.value


def start_copies(gpu: int, stream: int, copies: Iterable[Copy]) -> None:
    """Each end is on a GPU or in pinned memory."""
    with _on(gpu):
        for target, source, num_bytes in copies:
            _call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(num_bytes), c_void_p(stream))
