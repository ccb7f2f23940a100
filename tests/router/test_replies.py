import base64
import json

import numpy as np

from baton.router.http import replies


def test_a_tensor_is_written_in_bounded_parts_that_join_to_its_base64(monkeypatch):
    monkeypatch.setattr(replies, "PART_BYTES", 100)
    arrays = [np.random.default_rng(rows).random((rows, 37), np.float32) for rows in (1, 5, 2)]
    parts = list(replies.encode_in_parts({"data": replies.Base64(arrays)}))
    assert max(map(len, parts)) <= 136
    assert base64.b64decode(json.loads("".join(parts))["data"], validate=True) == np.concatenate(arrays).tobytes()
    assert replies.encode({"data": replies.Base64(arrays)}) == "".join(parts)
