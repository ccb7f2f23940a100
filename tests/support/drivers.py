"""A stand-in for NVIDIA's driver library, with the few calls that tell what GPUs a machine has."""

from types import SimpleNamespace

from baton.engine import devices

H100_BYTES = 85_017_493_504


def fake_gpus(monkeypatch, count=1, memory_bytes=H100_BYTES, driver=13000, torch_cuda="13.0", capability=9, status=0):
    """By default the machine has one H100 that suits its torch. `status` is what starting the driver returns."""

    def answer(value):
        def call(pointer, *_):
            pointer._obj.value = value
            return 0

        return call

    library = SimpleNamespace(
        cuInit=lambda _: status,
        cuDeviceGetCount=answer(count),
        cuDeviceTotalMem_v2=answer(memory_bytes),
        cuDriverGetVersion=answer(driver),
        cuDeviceGetAttribute=answer(capability),
    )
    monkeypatch.setattr(devices, "load_driver", lambda: library)
    monkeypatch.setattr(devices, "torch_cuda_version", lambda: torch_cuda)
