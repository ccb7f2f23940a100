"""A patched model's logprobs equal those that a cluster sampled with, bit for bit."""

import copy
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from baton.errors import BatonError, InvalidRequestError
from baton.models.hub import describe
from baton.trainers import exact
from baton.trainers.exact.gpu import GpuForward
from tests.support import plain_kernels
from tests.support.adapters import adapted_model, load_in_process
from tests.support.clusters import in_process
from tests.support.models import FAMILIES, VOCAB_SIZE, load_reference, save_tiny_model, with_heads
from tests.support.rollouts import packed_logprobs, padded_logprobs, roll_out, sampled
from tests.support.runners import all_logits, torch_runner
from tests.support.torch_ranks import INTERPRETED_KERNELS, torch_workers
from tests.support.vision import save_vision_model
from tests.support.wrappers import WITH_VISION

ON_TRITON_IN_CI = {"gpt-oss"}  # the interpreter takes seconds for each


def save(name, folder):
    return WITH_VISION[name](folder) if name in WITH_VISION else save_tiny_model(folder, **FAMILIES[name])


def assert_no_gap(model, rollouts, temperature=0.7):
    assert padded_logprobs(model, rollouts, temperature) == sampled(rollouts)
    assert packed_logprobs(model, rollouts, temperature) == sampled(rollouts)


@pytest.fixture(scope="module")
def rollouts(split_cluster):
    return roll_out(split_cluster)


@pytest.mark.parametrize("name", [*FAMILIES, *WITH_VISION])
def test_each_family_has_no_gap_under_the_defaults(name, tmp_path):
    folder = save(name, tmp_path)
    loader = transformers.AutoModelForImageTextToText if name in WITH_VISION else transformers.AutoModelForCausalLM
    model = exact.patch(loader.from_pretrained(folder, dtype=torch.float32), device="cpu").train()
    with in_process(describe(folder)) as cluster:
        exact.check(model, cluster.client)
        assert_no_gap(model, roll_out(cluster))
        assert cluster.total("kv_bytes_received")


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("qwen3-vl", marks=pytest.mark.acceptance)])
def test_text_has_no_gap_beside_a_tower_and_pixels_are_refused(family, tmp_path):
    folder = save_vision_model(tmp_path, family)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    exact.patch(model, device="cpu")
    with in_process(describe(folder)) as cluster:
        assert cluster.client.model_info().takes_images
        exact.check(model, cluster.client)
        assert_no_gap(model, roll_out(cluster))
    with pytest.raises(InvalidRequestError, match="does not take pixel_values"):
        model(torch.tensor([[5, 6]]), pixel_values=torch.zeros(1, 3, 32, 32))


def test_plain_transformers_has_a_gap(rollouts, reference):
    ids, logprobs = rollouts[0]
    logits = reference(torch.tensor([ids])).logits[0, -len(logprobs) - 1 : -1]
    plain = (logits / 0.7).log_softmax(1)[range(len(logprobs)), ids[-len(logprobs) :]].tolist()
    assert plain != logprobs
    assert plain == pytest.approx(logprobs, abs=0.5)


@pytest.mark.parametrize(
    ("name", "options", "layout"),
    [
        ("qwen3.5-moe", {}, {"tensor_parallel_size": 2}),
        ("olmo2", {"compute_dtype": "float32"}, {"tensor_parallel_size": 2, "speculation": "suffix"}),
        ("deepseek-v3", {"kv_dtype": "fp8", "compute_dtype": "bfloat16"}, {"max_num_tokens": 7, "block_size": 32}),
        ("gpt-oss", {"kv_dtype": "fp8", "compute_dtype": "float32"}, {}),
        ("qwen3", {"kv_dtype": "bfloat16", "quantization": "int8"}, {}),
        ("phi4-longrope", {"max_model_len": 32}, {}),
    ],
    ids=str,
)
def test_the_options_that_change_bits_are_followed_and_a_layout_changes_none(name, options, layout, tmp_path):
    folder = save_tiny_model(tmp_path, **with_heads(4, FAMILIES[name]))
    model = exact.patch(load_reference(folder), device="cpu", **options)
    with in_process(describe(folder, max_model_len=options.get("max_model_len")), **options, **layout) as cluster:
        exact.check(model, cluster.client)
        rollouts = roll_out(cluster, lengths=(20, 3, 11))
        assert [each._engine.runner.num_ranks for each in cluster.backends] == [
            layout.get("tensor_parallel_size", 1)
        ] * 2
    assert_no_gap(model, rollouts)
    if options:
        assert packed_logprobs(exact.patch(load_reference(folder), device="cpu"), rollouts) != sampled(rollouts)


@pytest.mark.parametrize("temperature", [1.0, 1.3])
def test_a_batch_of_several_steps_and_a_head_of_several_parts_have_no_gap(temperature, tmp_path):
    folder = save_tiny_model(tmp_path, vocab_size=9001, **FAMILIES["qwen3.5-moe"])
    with in_process(describe(folder), context=0) as cluster:
        rollouts = roll_out(cluster, lengths=(490, 480, 5, 470, 300), temperature=temperature)
    assert_no_gap(exact.patch(load_reference(folder), device="cpu"), rollouts, temperature)


def test_layers_that_share_a_choice_of_tokens_have_no_gap_over_several_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("baton.trainers.exact.cpu._STEP_ROWS", 24)
    ids = torch.randint(VOCAB_SIZE, (2, 50), generator=torch.Generator().manual_seed(0))
    folder = save_tiny_model(tmp_path, **FAMILIES["glm-5.2"])
    in_steps = exact.patch(load_reference(folder))(ids).logits
    monkeypatch.undo()
    assert torch.equal(in_steps, exact.patch(load_reference(folder))(ids).logits)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_auto_follows_the_stored_dtype_and_not_the_loaded_one(stored, tmp_path):
    folder = save_tiny_model(tmp_path, dtype=stored)
    with in_process(describe(folder), context=0) as cluster:
        rollouts = roll_out(cluster)
        for loaded in {stored, torch.float32}:
            model = exact.patch(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=loaded), device="cpu")
            exact.check(model, cluster.client)
            assert_no_gap(model, rollouts)


@pytest.mark.parametrize("compute_dtype", ["float32", "bfloat16"])
def test_the_gap_stays_zero_as_float32_weights_change(compute_dtype, tiny, tiny_folder, tmp_path):
    """Changing `.data` leaves no trace in a tensor's version, as in FSDP and some optimizers."""
    model = exact.patch(load_reference(tiny_folder), compute_dtype=compute_dtype, device="cpu")
    exact.logprobs(model, torch.arange(40)[None]).sum().backward()
    for parameter in model.parameters():
        parameter.data += 1e-3 * parameter.grad
    save_file(model.state_dict(), file := str(tmp_path / "trained.safetensors"))
    with in_process(replace(tiny, weight_files=(file,)), compute_dtype=compute_dtype) as cluster:
        assert_no_gap(model, roll_out(cluster))


def test_checkpointing_autocast_and_a_copy_change_no_bit(rollouts, tiny_folder):
    model = exact.patch(load_reference(tiny_folder), device="cpu").train()
    model.gradient_checkpointing_enable()
    with torch.autocast("cpu", torch.bfloat16):
        assert_no_gap(model, rollouts)
    reference = copy.deepcopy(model)
    model.lm_head.weight.data *= 2
    assert_no_gap(reference, rollouts)
    assert packed_logprobs(model, rollouts) != sampled(rollouts)


def test_torch_compile_gets_nothing_to_compute_in_its_own_way(rollouts, tiny_folder):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = exact.patch(load_reference(tiny_folder), device="cpu")
    model.model.layers[0].compile(backend=backend)
    assert_no_gap(torch.compile(model, backend=backend), rollouts)
    assert not graphs


def test_fsdp_with_mixed_precision_changes_no_bit_and_gets_every_gradient(rollouts, tiny_folder):
    model = exact.patch(load_reference(tiny_folder), device="cpu").train()
    unsharded = copy.deepcopy(model).bfloat16()
    ids = torch.tensor([rollouts[0].token_ids])
    exact.logprobs(unsharded, ids).sum().backward()
    with patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=True)
        for module in [model.model.embed_tokens, *model.model.layers, model.lm_head, model]:
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
        with torch.no_grad():
            assert_no_gap(model, rollouts)
            assert_no_gap(exact.patch(model, device="cpu"), rollouts)  # as NeMo-RL does, after the sharding
        exact.logprobs(model, ids).sum().backward()
        for ours, expected in zip(model.parameters(), unsharded.parameters(), strict=True):
            assert torch.equal(ours.grad.full_tensor(), expected.grad.float())
        inside = exact.patch(load_reference(tiny_folder), device="cpu")
        fully_shard(inside.model.layers[1].mlp, mesh=init_device_mesh("cpu", (1,)))
        with pytest.raises(BatonError, match=r"layers\.1\.mlp\.gate_proj\.weight is a DTensor"):
            inside(ids)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("name", ["llama3", "phi3", "qwen3.5-moe"])
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_an_adapter_has_no_gap_and_can_be_switched_off(name, is_patched_first, tmp_path):
    folder = save(name, tmp_path)
    modules = r".*(_proj|_proj_.*)"
    model = adapted_model(folder, target_modules=modules, rank_pattern={"down_proj": 11}, use_rslora=True)
    model.save_pretrained(tmp_path / "policy")
    if is_patched_first:
        model = peft.PeftModel.from_pretrained(exact.patch(load_reference(folder), device="cpu"), tmp_path / "policy")
    else:
        exact.patch(model, device="cpu")
    with in_process(describe(folder), enable_lora=True) as cluster:
        load_in_process(cluster, describe(folder), tmp_path / "policy")
        adapted, plain = roll_out(cluster, model="policy"), roll_out(cluster)
    assert adapted != plain
    assert_no_gap(model, adapted)
    with model.disable_adapter():
        assert_no_gap(model, plain)


def test_logits_and_the_loss_are_shaped_as_in_transformers(tiny_folder, reference):
    model = exact.patch(load_reference(tiny_folder), compute_dtype="float32", kv_dtype="float32", device="cpu")
    ids = torch.arange(60).view(2, 30)
    labels = ids.where(ids % 3 > 0, -100)
    assert model(ids, labels=labels).loss.item() == pytest.approx(reference(ids, labels=labels).loss.item(), rel=1e-5)
    assert exact.logprobs(model, ids[:, :1]).shape == (2, 0)
    model(ids).logits.div_(0.7).sum().backward()  # as verl applies a temperature
    for kept in (0, 4, torch.tensor([7, 2])):
        (logits,) = model(ids, logits_to_keep=kept, use_cache=False, return_dict=False)
        torch.testing.assert_close(logits, reference(ids, logits_to_keep=kept).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["gemma3", "gpt-oss", "deepseek-v3", "qwen3.5-moe", "qwen3-next"])
def test_the_torch_level_model_rounds_float32_weights_to_bfloat16_in_the_same_places(name, tmp_path):
    """Triton's interpreter has no bfloat16, so the kernels' twins stand in. Without FP8 weights, fp8 is bfloat16."""
    folder = save_tiny_model(tmp_path, dtype=torch.float32, **FAMILIES[name])
    with torch_runner(describe(folder), compute_dtype="fp8") as runner:
        assert runner.spec.float_dtype == torch.bfloat16
        expected = all_logits(runner, list(range(25)))
    with patch("baton.trainers.exact.patching.forward_for", lambda *given: GpuForward(*given, plain_kernels)):
        model = exact.patch(load_reference(folder), compute_dtype="bfloat16", device="cpu")
    for name, module in model.named_modules():
        if name.endswith(("k_proj", "up_proj")):  # a matrix is joined with others, whose dtype may differ
            module.weight.data = module.weight.data.bfloat16()
    logits = model(torch.arange(25)[None]).logits[0]
    assert logits.tolist() == expected.tolist()
    logits.sum().backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


@contextmanager
def in_triton():
    """Within the block, both clusters and trainers run the Triton kernels, in Triton's interpreter."""
    from baton.engine.torch.routines import CudaRoutines
    from tests.support import interpreted

    def routines(vocab_size):
        return CudaRoutines(vocab_size, torch.device("cpu"))

    with (
        torch_workers(INTERPRETED_KERNELS, routines),
        patch("baton.trainers.exact.patching.forward_for", lambda *given: GpuForward(*given, interpreted)),
        patch("baton.trainers.exact.scoring.routines_for", lambda logits: routines(logits.shape[-1])),
        patch("baton.trainers.exact.gpu._STEP_ROWS", 16),
    ):
        yield


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs these kernels on the GPU")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each, marks=[] if each in {*ON_TRITON_IN_CI, "adapter"} else pytest.mark.acceptance)
        for each in [*FAMILIES, "adapter"]
    ],
)
def test_the_triton_kernels_have_no_gap(name, tmp_path):
    pytest.importorskip("triton")
    has_adapter = name == "adapter"
    folder = save("qwen3.5" if has_adapter else name, tmp_path)
    model = adapted_model(folder) if has_adapter else load_reference(folder)
    on_cpu = exact.patch(copy.deepcopy(model), compute_dtype="float32", device="cpu")
    with in_triton(), in_process(describe(folder), context=0, enable_lora=has_adapter) as cluster:
        if has_adapter:
            model.save_pretrained(tmp_path / "policy")
            load_in_process(cluster, describe(folder), tmp_path / "policy")
        rollouts = roll_out(cluster, lengths=(21, 2), max_tokens=2, model="policy" if has_adapter else None)
        exact.patch(model, compute_dtype="float32", device="cpu")
        assert packed_logprobs(model, rollouts) == sampled(rollouts)
    assert packed_logprobs(on_cpu, rollouts) != sampled(rollouts), "the CPU's kernels add in another order"
