import random
from dataclasses import fields

import msgpack
import numpy as np
import pytest

from baton import SamplingParams
from baton.errors import TransferError
from baton.outputs import ChoiceDelta, Finish, FinishReason, LogitRows, Usage, collect
from baton.transport import wire
from baton.transport.tensors import FRAME_BYTES, TensorReader, new_floats, to_frames
from baton.v1 import inference_pb2 as pb
from tests.support.workloads import bits, random_params


def test_the_proto_has_every_setting():
    assert {field.name for field in fields(SamplingParams)} == set(pb.SamplingParams.DESCRIPTOR.fields_by_name)


def test_settings_survive_the_wire():
    rng = random.Random(0)
    extremes = SamplingParams(seed=0, temperature=0, top_p=0, logprobs=0, skip_special_tokens=False, cache_salt="é")
    for params in [extremes, SamplingParams(seed=2**64 - 1), *(random_params(rng) for _ in range(300))]:
        message = pb.SamplingParams.FromString(wire.params_to_wire(params).SerializeToString())
        assert wire.params_from_wire(message) == params


def test_a_huge_reply_travels_in_small_messages():
    count = 30_000
    top = dict.fromkeys(range(100000, 100020), -1.5)
    finish = Finish(FinishReason.STOP_WORDS, (3, 4))
    pieces = [
        LogitRows(None, 0, np.random.default_rng(0).random((40, 50_000), np.float32)),
        ChoiceDelta(0, 0, list(range(count)), "text", [-0.5] * count, [top] * count, finish, -2.0),
        Usage(1, count, 0, 0),
    ]
    messages = list(wire.pieces_to_wire(pieces))
    reader = wire.PieceReader()
    assert max(message.ByteSize() for message in messages) < 2.1 * 2**20
    assert bits(collect("", [piece for each in messages for piece in reader.read(each)])) == bits(collect("", pieces))


@pytest.mark.parametrize("num_logprobs", [8195, 5], ids=["replayed with logprobs", "replayed without"])
def test_new_tokens_keep_their_top_logprobs_behind_a_long_replay(num_logprobs):
    tops = [{token_id: -1.0} for token_id in range(8190, 8195)]
    joined = ChoiceDelta(0, 0, list(range(8195)), "text", [-1.0] * num_logprobs, tops)
    parts = [part for message in wire.pieces_to_wire([joined]) for part in wire.PieceReader().read(message)]
    assert [(part.position, part.top_logprobs) for part in parts] == [(0, []), (4096, tops[:2]), (8192, tops[2:])]


REPEATING_SHAPE = msgpack.packb({"checksum": 0, "shape": ["aa", 2**31, 2**31]})  # its product is a string


def flip_a_bit(frames):
    frames[1].data = bytes([frames[1].data[0] ^ 1]) + frames[1].data[1:]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (flip_a_bit, "checksum"),
        (lambda frames: frames.pop(), "missing its last frame"),
        (lambda frames: frames.pop(0), "belong to no tensor"),
        (lambda frames: frames.append(frames[-1]), "belong to no tensor"),
        (lambda frames: setattr(frames[0], "header", b"\x01"), "malformed"),
        (lambda frames: setattr(frames[0], "header", REPEATING_SHAPE), "malformed"),
        (lambda frames: setattr(frames[0], "header", next(to_frames(np.zeros(3, np.int32)))[0]), "expected a tensor"),
    ],
)
def test_a_damaged_tensor_is_refused(damage, complaint):
    tensor = np.arange(FRAME_BYTES // 2 + 5, dtype=np.float32)
    frames = [pb.TensorFrame(header=header, data=data) for header, data in to_frames(tensor)]
    damage(frames)
    reader = TensorReader(new_floats(2**24))
    with pytest.raises(TransferError, match=complaint):
        for frame in frames:
            reader.add(frame)
        reader.close()
