from collections import Counter
from types import SimpleNamespace

import numpy as np

from baton.engine.core.collectors import MAX_DEVICE_ROWS, LogitsBuffers


def test_past_the_devices_room_a_buffer_keeps_its_rows_on_the_host_and_gives_the_same():
    allocated = []
    runner = SimpleNamespace(new_rows=lambda count: allocated.append(count) or np.zeros((count, 3)), to_host=np.array)
    buffers = LogitsBuffers(runner, Counter())
    on_device, on_host = (buffers.new(MAX_DEVICE_ROWS // 2, 2) for _ in range(2))
    assert allocated == [MAX_DEVICE_ROWS]
    steps = np.arange(12.0).reshape(2, 2, 3)
    for buffer in (on_device, on_host):
        for rows in steps:
            buffer.add(rows)
        assert np.array_equal(buffer.flush(), steps)
    del on_device
    buffers.new(8, 1)
    assert allocated == [MAX_DEVICE_ROWS, 8]
