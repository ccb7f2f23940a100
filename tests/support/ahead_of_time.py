"""Compile the kernels for a GPU that is not here: `python -m tests.support.ahead_of_time CAPABILITY SHARED_BYTES`.

It calls them as large models would, and prints each kernel's name, shared memory and bytes of spilled registers.
A third argument names other calls, such as the tuner's `candidates`. The end of this file lists them.
It fails if ptxas warns that a default shape loses performance.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.batch import NO_OFFSETS, Batch, Paging, pack
from baton.engine.torch.kernels.cuda import limits, sampling
from baton.engine.torch.kernels.cuda.linear import products, sliced
from baton.engine.torch.kernels.cuda.mixers import attention
from baton.engine.torch.kernels.interface import (
    Entries,
    Gains,
    Heads,
    Latents,
    Paged,
    Parts,
    Recurrence,
    Slices,
    Turning,
    Weight,
    query_dtype,
)
from baton.engine.torch.kernels.tower import Pooling, RowNorm
from baton.models.architecture import Activation, Routing, SquaredRelu
from tests.support.deepseek_v4 import random_connection
from tests.support.recurrent import REAL_SIZES, mixer_of


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def eight_slices(multiple):
    return Slices(torch.empty(9, dtype=torch.int32), multiple, has_first=True)


def call_sliced_matmuls(dtype=torch.bfloat16):
    """Each kind of weight with its slices apart, and with the tiles that hold the most sums."""
    scales = torch.empty(1)
    codes = torch.empty(4096, 2048, dtype=torch.uint8)
    floats = Weight(torch.empty(4096, 4096, dtype=dtype), slices=eight_slices(512))
    fp8 = Weight(torch.empty(4096, 4096, dtype=torch.float8_e4m3fn), scales, None, 128, slices=floats.slices)
    four_bits = Weight(codes, scales.half(), codes, 128, slices=floats.slices)
    for weight in (floats, fp8, fp8._replace(input_group=128), four_bits):
        for num_rows in (1, 128, 512):
            cuda.sliced_matmul(torch.empty(num_rows, 4096, dtype=dtype), weight)
    cuda.sliced_matmul(torch.empty(512, 4096, dtype=dtype), floats._replace(bias=scales), addend=scales)


def call_recurrent_kernels(names=REAL_SIZES):
    packed, sizes = pack([], [Paging(128, None)], 1)
    (batch,) = Batch.views(torch.from_numpy(packed), sizes, 8192)
    floats = partial(torch.empty, dtype=torch.float32)
    for name in names:
        part = mixer_of(**REAL_SIZES[name])
        keys, values = part.padded_sizes
        taps = floats(part.num_heads, part.TAPS + 1, 2 * keys + part.sharing * values)
        net = Recurrence(part, batch.spans, taps, floats(1), floats(part.num_value_heads, values))
        projected = torch.empty(1, 2 * (part.key.features + part.value.features), dtype=torch.bfloat16)
        cache = floats(1, part.num_heads, *part.kept.shape)
        gated, squares = cuda.recur(projected, floats(1, part.num_value_heads), net, cache, batch)
        cuda.norm_groups(gated, squares[None], 0, net, torch.bfloat16)


def call_sparse_attention(batch, kv_dtype=torch.float16, row_counts=(1,)):
    """As DeepSeek V3.2 does on four ranks."""
    bfloat16 = partial(torch.empty, dtype=torch.bfloat16)
    floats = torch.empty(1)
    keys = torch.empty(1, 1, 1, 16, 128, dtype=kv_dtype)
    latents = torch.empty(1, 1, 1, 16, 576, dtype=kv_dtype)
    for num_rows in row_counts:
        given = bfloat16(num_rows, 64, 128), bfloat16(num_rows, 128)
        index_queries = cuda.index_and_cache(*given, Gains(floats, 1e-6), floats, torch.empty(1, 2, 32), keys, batch)
        chosen = cuda.choose_entries(index_queries, floats, keys, batch, 2048)
        queries = torch.empty(num_rows, 32, 576, dtype=query_dtype(latents))
        cuda.attend(queries, latents, batch, 2**30, 0.1, bfloat16(num_rows, 32, 512), chosen=chosen)


def call_compressed_attention(batch, kv_dtype=torch.float16, num_heads=64):
    """As DeepSeek V4's three kinds of layer do."""
    floats = torch.empty(1)
    turning = Turning(Gains(floats, 1e-6), torch.empty(1, 2, 32))
    heads = torch.empty(1, num_heads, 512, dtype=torch.bfloat16)
    window = Paged(torch.empty(1, 1, 1, 16, 512, dtype=kv_dtype), batch)
    cuda.keep_keys(heads[:, 0], turning, window)
    queries = cuda.turn_heads(heads, turning, batch, query_dtype(window.cache))
    cuda.attend_compressed(queries, floats, window, 128, None, heads)
    for stride, num_gates, span, chosen in [(4, 2, 16, torch.empty(1, 512, dtype=torch.int32)), (128, 1, 128, None)]:
        unpooled = Paged(torch.empty(1, 1, 1, span, 2 * num_gates * 512), batch)
        entries = Paged(torch.empty(1, 1, 1, span // stride, 512, dtype=kv_dtype), batch)
        cuda.pool(unpooled, torch.empty(stride, num_gates, 512), turning, entries)
        cuda.attend_compressed(queries, floats, window, 128, Entries(entries, stride, chosen), heads)
    cuda.turn_heads(heads, turning._replace(norm=None), batch, heads.dtype, direction=-1)


def call_indexed_attention():
    """Sparse and compressed attention with each type of cache, in a small step and in a large one."""
    packed, sizes = pack([], [Paging(16, 1)], 1)
    (batch,) = Batch.views(torch.from_numpy(packed), sizes, 8192)
    for kv_dtype in (torch.float16, torch.float8_e4m3fn, torch.float32):
        call_sparse_attention(batch, kv_dtype, row_counts=(1, 512))
        call_compressed_attention(batch, kv_dtype)


def call_other_formats(dtype=torch.bfloat16):
    """NVFP4, MXFP4, int8 and shuffled groups: gated, sliced and as experts, at DeepSeek V3's widths."""
    floats = torch.empty(1)
    ids = torch.empty(1, dtype=torch.int32)
    packed, sizes = pack([], [Paging(16, 16)], 1)
    (batch,) = Batch.views(torch.from_numpy(packed), sizes, 8192)

    def weights(*shape):
        codes = torch.empty(*shape[:-1], shape[-1] // 2, dtype=torch.uint8)
        yield Weight(codes, floats.to(torch.float8_e4m3fn), None, 16, is_float4=True, feature_scales=floats)
        yield Weight(codes, floats.to(torch.uint8), None, 32, is_float4=True)
        yield Weight(torch.empty(shape, dtype=torch.int8), floats.to(dtype), None, 128)
        yield Weight(codes, floats.half(), codes, 128, group_ids=ids)

    for num_rows in (1, 128, 512):
        inputs = torch.empty(num_rows, 7168, dtype=dtype)
        for weight in weights(36864, 7168):
            cuda.gated_matmul(inputs, weight, Activation())
        for weight in weights(7168, 16384):
            cuda.sliced_matmul(torch.empty(num_rows, 16384, dtype=dtype), weight._replace(slices=eight_slices(2048)))
    choices = cuda.choose(torch.empty(128, 32), Routing(8), None, batch, range(32))
    for weight in weights(32, 4096, 7168):
        cuda.gated_matmul(inputs[:128], weight, Activation(), choices)


def call_other_heads(dtype=torch.float16):
    """Attention with MiMo V2's keys of 192 and values of 128, and with Gemma 4's heads of 256 and 512."""
    packed, sizes = pack([], [Paging(16, 16)], 1)
    (batch,) = Batch.views(torch.from_numpy(packed), sizes, 8192)
    for num_heads, num_kv_heads, head_dim, value_dim in [(64, 4, 192, 128), (16, 8, 256, 256), (32, 4, 512, 512)]:
        cache = torch.empty(1, num_kv_heads, 2, 16, head_dim, dtype=dtype)
        num_vectors = num_heads + 2 * num_kv_heads
        heads = Heads(Gains(torch.empty(num_vectors, head_dim), 1e-6), torch.empty(1, 2, 64))
        for num_rows in (1, 512):
            queries = cuda.rotate_and_cache(
                torch.empty(num_rows, num_vectors * head_dim).bfloat16(), heads, cache, batch
            )
            cuda.attend(queries, cache, batch, 2**30, 0.1, torch.empty(num_rows, num_heads, value_dim).bfloat16())


def call_attention_to_whole_tiles():
    """As Gemma 3's 27B and 4B do, and Gemma 4's windows."""
    packed, sizes = pack([], [Paging(16, 16)], 1, offsets=NO_OFFSETS)
    (batch,) = Batch.views(torch.from_numpy(packed), sizes, 8192)
    for num_heads, num_kv_heads, head_dim in [(32, 16, 128), (8, 4, 256)]:
        cache = torch.empty(1, num_kv_heads, 2, 16, head_dim, dtype=torch.float16)
        for num_rows in (1, 512):
            queries = torch.empty(num_rows, num_heads, head_dim, dtype=cache.dtype)
            cuda.attend(queries, cache, batch, 1024, 0.1, queries.bfloat16(), num_ahead=batch.num_ahead)


def call_streams_and_their_experts(batch, size=7168, num_experts=384):
    """As DeepSeek V4-Pro does, on eight ranks."""
    streams = torch.empty(1, 4 * size)
    _, gates = cuda.read_streams(streams, random_connection(4, size, 20), Gains(streams, 1e-6), torch.bfloat16)
    addends = torch.empty(8, 1, size)
    cuda.write_streams(streams, Parts(addends, shared=addends), gates)
    table = torch.empty(1, 6, dtype=torch.int32)
    cuda.choose(torch.empty(1, num_experts), Routing(6, "sqrt_softplus"), None, batch, range(0), table)


def call_tower_kernels(dtype=torch.bfloat16):
    """As Gemma 4's tower does."""
    floats = torch.empty(9, 1152)
    queries, keys, values = torch.empty(9, 3, 16, 72, dtype=dtype).unbind(1)
    cuda.norm_rows(floats, RowNorm(1e-6, floats), dtype)
    cuda.norm_and_turn(queries, RowNorm(1e-6, floats), floats)
    cuda.attend_both_ways(queries, keys, values, 1.0)
    cuda.apply_gelu(torch.empty(9, 4304, dtype=dtype), "tanh", queries)
    cuda.pool_rows(floats, Pooling(9, 34.0, floats, floats))


def call_real_towers(compute_dtype="bfloat16", names=None):
    """Load one layer of each published tower. It fails if a later tile, of whatever size, compiles another kernel."""
    from tests.support.torch_towers import REAL_TOWERS, tile_of, torch_tower, with_real_tower  # these take seconds

    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["repr"])
    for name in names or REAL_TOWERS:
        model = with_real_tower(name, num_layers=1)
        with torch_tower(model, cuda.__name__, compute_dtype=compute_dtype, max_model_len=256) as tower:
            num_at_start = len(compiled)
            for grid in [(4, 4), (3, 7), (27, 77)]:  # in tokens. The last has several bands, and outgrows the room
                tower.encode(tile_of(model.architecture.tower, *grid))
            assert 0 < num_at_start == len(compiled), compiled[num_at_start:]


def call_other_towers():
    """The other compute dtypes, and quantized matrices at a tower's widths."""
    call_real_towers("float16", ["smolvlm-256m"])
    call_real_towers("float32", ["smolvlm-256m", "gemma4-26b"])
    floats = torch.empty(1)
    for features, depth in [(4304, 1152), (1152, 4304)]:
        inputs = torch.empty(1, depth, dtype=torch.bfloat16)
        codes = torch.empty(features, depth // 2, dtype=torch.uint8)
        fp8 = Weight(torch.empty(features, depth, dtype=torch.float8_e4m3fn), floats, None, 128, floats)
        nvfp4 = Weight(codes, floats.to(torch.float8_e4m3fn), None, 16, floats, True, feature_scales=floats)
        for weight in (fp8, fp8._replace(input_group=128), Weight(codes, floats.half(), codes, 128, floats), nvfp4):
            if features > depth:
                cuda.tower_matmul(inputs, weight, inputs.new_empty(1, features))
            else:
                hidden = torch.empty(1, features)
                cuda.tower_matmul(inputs, weight, hidden, addend=hidden)


def call_every_kernel(dtype=torch.bfloat16):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    floats = empty(1, 128256, dtype=torch.float32)
    packed, sizes = pack([], [Paging(16, 16)], 1)
    (batch,) = Batch.views(torch.from_numpy(packed), sizes, 8192)
    for num_rows in (1, 512):
        cuda.matmul(empty(num_rows, 4096), Weight(empty(4096, 4096)))
        cuda.gated_matmul(empty(num_rows, 4096), Weight(empty(28672, 4096)), Activation())
        choices = cuda.choose(empty(num_rows, 16, dtype=torch.float32), Routing(8), None, batch, range(16))
        fp8 = Weight(empty(16, 1536, 4096, dtype=torch.float8_e4m3fn), floats, None, 128)
        gated = cuda.gated_matmul(empty(num_rows, 4096), fp8, Activation(1.6, 0.07), choices)
        codes = empty(16, 4096, 384, dtype=torch.uint8)
        outputs = cuda.matmul(gated, Weight(codes, empty(1), codes, 32, floats), choices=choices)
    cuda.gated_matmul(empty(512, 4096), Weight(empty(28672, 4096)), Activation(), addend=floats)
    by_fp8 = Weight(empty(4096, 4096, dtype=torch.float8_e4m3fn), floats, None, 128, input_group=128)
    cuda.matmul(empty(512, 4096), by_fp8)
    by_channel = Weight(empty(4096, 704, dtype=torch.float8_e4m3fn), floats, None, 704)
    for weight in (by_channel, by_channel._replace(group_size=16)):
        cuda.matmul(empty(32, 704), weight)
    float4 = Weight(
        empty(16, 5760, 1440, dtype=torch.uint8), empty(1, dtype=torch.uint8), None, 32, floats, is_float4=True
    )
    cuda.gated_matmul(empty(512, 2880), float4, Activation(1.7, limit=7.0, up_offset=1.0), choices)
    cuda.combine(outputs, choices, eight_slices(2))
    cuda.sliced_matmul(empty(512, 4096), Weight(empty(4096, 4096), slices=eight_slices(512)))
    cuda.choose(
        empty(1, 160, dtype=torch.float32), Routing(8, "sigmoid", num_groups=8, top_groups=4), floats, batch, range(20)
    )
    gains = Gains(floats, 1e-5)
    addends = empty(8, 1, 7168, dtype=torch.float32)
    cuda.add_and_norm(floats, Parts(addends, gains, 1.0, addends, floats), gains, dtype)
    cuda.add_and_norm(floats, Parts(empty(1, 1, 2816, dtype=torch.float32), gains, stream_scale=floats), gains, dtype)
    cuda.cap_logits(empty(1, 262144, dtype=torch.float32), 30.0)
    cuda.add_up(Parts(addends, None, 1.0, addends, floats))
    angles = empty(1, 2, 32, dtype=torch.float32)
    wide = cuda.head_squares(empty(1, 6144), 40, 128)[None]
    for kv_dtype, squares, kv_scales in [(torch.float16, None, None), (torch.float8_e4m3fn, wide, floats)]:
        cache = empty(1, 8, 2, 16, 128, dtype=kv_dtype)
        queries = cuda.rotate_and_cache(empty(1, 6144), Heads(gains, angles, squares), cache, batch, kv_scales)
        cuda.attend(queries, cache, batch, 4096, 0.1, empty(1, 32, 128), kv_scales=kv_scales)
    cuda.attend(
        empty(64, 32, 128, dtype=torch.float16), empty(1, 8, 2, 16, 128).half(), batch, 4096, 0.1, empty(64, 32, 128)
    )
    cache = empty(1, 2, 2, 16, 256, dtype=torch.float16)
    cuda.attend(empty(1, 8, 256, dtype=torch.float16), cache, batch, 128, 0.1, empty(1, 8, 256), floats)
    cuda.copy_slots(cache, batch._replace(copies=batch.spans))
    cuda.keep_tap(empty(1, 4096, dtype=torch.float32), empty(1, 1, 1, 16, 4096), batch)
    cuda.gate(empty(1, 2048), empty(1, 2048))
    cache = empty(1, 1, 1, 16, 576, dtype=torch.float16)
    queries = cuda.join_and_cache(
        Latents(empty(1, 32, 512), empty(1, 32, 64), empty(1, 576)), gains, angles, cache, batch, floats
    )
    cuda.attend(queries, cache, batch, 2**30, 0.1, empty(1, 32, 512))
    call_sparse_attention(batch)
    call_recurrent_kernels(["qwen3-next"])
    call_compressed_attention(batch)
    call_streams_and_their_experts(batch)
    call_tower_kernels()
    cuda.gated_matmul(empty(1, 4096), Weight(empty(5376, 4096)), SquaredRelu())
    slots = empty(1, dtype=torch.int64)
    sampling.argmax(floats, slots, floats)
    sampling.draw(floats, slots, empty(1, 5, dtype=torch.float64), floats)
    sampling.log_softmax(floats, slots, floats)


def compile_for(capability, shared_bytes, calls=call_every_kernel):
    compiled = []
    run = triton.JITFunction.run
    triton.runtime.driver.set_active(AbsentGpu(capability))
    limits.shared_bytes = lambda _: shared_bytes
    triton.JITFunction.run = lambda *given, **named: compiled.append(run(*given, **named | {"warmup": True}))
    calls()
    triton.JITFunction.run = run
    return compiled


def call_every_candidate():
    def launch_all(site, shapes, launch, out):
        for shape in shapes:
            if shape != products.CUBLAS:
                launch(shape, out)

    products.launch_best = attention.launch_best = launch_all
    sliced.best_shape = lambda site, shapes, *others: launch_all(site, shapes, *others) or shapes[0]
    bfloat16 = partial(torch.empty, dtype=torch.bfloat16)
    fp8 = Weight(torch.empty(4096, 4096, dtype=torch.float8_e4m3fn), torch.empty(1), None, 128)
    packed, sizes = pack([], [Paging(16, 16)], 1)
    (batch,) = Batch.views(torch.from_numpy(packed), sizes, 8192)
    for num_rows in (1, 128, 1024):
        cuda.gated_matmul(bfloat16(num_rows, 4096), Weight(bfloat16(4096, 4096)), Activation())
        cuda.matmul(bfloat16(num_rows, 4096), fp8)
        cuda.sliced_matmul(bfloat16(num_rows, 4096), Weight(bfloat16(4096, 4096), slices=eight_slices(512)))
        queries = bfloat16(num_rows, 32, 128)
        cuda.attend(queries.half(), bfloat16(1, 8, 2, 16, 128).half(), batch, 4096, 0.1, queries)


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def performance_warnings(kernel):
    """Return ptxas's C75xx warnings, which say that it has serialized Hopper's matrix instructions.

    The matmul's loop over slices relies on their overlap. Triton drops ptxas's log, so ptxas runs again here.
    """
    ptx = kernel.asm["ptx"]
    if "wgmma" not in ptx:
        return []
    target = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
    options = ["-v", "--regAllocOptLevel=2", f"--fmad={str(kernel.metadata.enable_fp_fusion).lower()}"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, *options, f"--gpu-name={target}", "kernel.ptx"]
        log = subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
    return re.findall(r"C75\d\d.*Potential Performance Loss.*", log)


if __name__ == "__main__":
    others = {
        "candidates": call_every_candidate,
        "sliced": call_sliced_matmuls,
        "recurrent": call_recurrent_kernels,
        "formats": call_other_formats,
        "heads": call_other_heads,
        "tiles": call_attention_to_whole_tiles,
        "indexed": call_indexed_attention,
        "towers": call_real_towers,
        "other-towers": call_other_towers,
    }
    kernels = compile_for(*map(int, sys.argv[1:3]), others[sys.argv[3]] if sys.argv[3:] else call_every_kernel)
    examined = dict.fromkeys(kernels)  # a kernel may have been called many times
    if sys.argv[3:] != ["candidates"]:  # the tuner times those, so a slow one does no harm
        warnings = [warning for each in examined for warning in performance_warnings(each)]
        assert not warnings, warnings
    spilled = {each: spilled_bytes(each) for each in examined}
    print(json.dumps([(each.name, each.metadata.shared, spilled[each]) for each in kernels]))
