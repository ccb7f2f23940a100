"""Each operation's gradient is its twin's in transformers, and is the slope of the operation's own forward pass."""

import copy
from operator import attrgetter

import pytest
import torch

from baton.models.architecture import Branch, HyperConnection, Linear, Norm, parts_of
from baton.trainers import exact
from baton.trainers.exact import operations
from baton.trainers.exact.formulas.recurrence import recur
from baton.trainers.exact.patching import patch_of
from baton.trainers.exact.sequences import Sequences
from tests.support.adapters import adapted_model
from tests.support.models import FAMILIES, VOCAB_SIZE, load_reference, save_tiny_model

PRECISE = {"compute_dtype": "float32", "kv_dtype": "float32", "device": "cpu"}
IDS = torch.randint(VOCAB_SIZE, (2, 70), generator=torch.Generator().manual_seed(0))  # DeltaNet takes two chunks
IDS[0, 5] = 0  # some families give their padding token no gradient


def relative_error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None and each.grad.any()}


def assert_same_gradients(model, twin, tolerance=2e-3):
    ours, expected = gradients(model), gradients(twin)
    assert expected and ours.keys() == expected.keys()
    scale = max(each.norm() for each in expected.values())  # a key's bias, for one, has hardly any gradient
    for name in expected:
        assert (ours[name] - expected[name]).norm() < tolerance * (expected[name].norm() + 1e-3 * scale), name


def plain_logprobs(model, ids, temperature=1.0):
    return (model(ids).logits[:, :-1] / temperature).log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]


def operations_of(model):
    """Yield each part, with a function that computes it from rows."""
    sequences = Sequences.of(IDS, None, None)
    chosen = operations.ChosenTokens()
    for unit in patch_of(model).units[1:]:
        module = attrgetter(unit.path)(model)
        for part, finder in unit.parts:

            def compute(rows, unit=unit, part=part, finder=finder, module=module):
                given = rows[None] if isinstance(part, Linear) else rows
                tensors = finder.find(module, rows.device)
                outputs = operations.compute(unit.forward, part, tensors, given, sequences, chosen)
                return outputs.view(len(rows), -1)

            yield part, compute


def layer_without_attention(twin, path):
    """Gemma 4's second branch has no module of its own, so its twin is the layer with attention's output zeroed."""
    layer = attrgetter(path)(twin)
    given = {}
    with layer.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True), torch.no_grad():
        twin(IDS, use_cache=False)

    def compute(rows):
        with layer.post_attention_layernorm.register_forward_hook(lambda _, __, outputs: torch.zeros_like(outputs)):
            return layer(rows.view(*IDS.shape, -1), **given).view_as(rows)

    return compute


def twin_of(part, twin):
    """Return a function that computes the part with transformers' own modules."""

    def norm(each, rows):
        return attrgetter(each.gains.name.removesuffix(".weight"))(twin)(rows) * each.scale if each else rows

    if isinstance(part, Norm):
        return lambda rows: norm(part, rows)
    if isinstance(part, Linear):
        cap = getattr(twin.config, "final_logit_softcapping", None)
        return (lambda rows: cap * torch.tanh(twin.lm_head(rows) / cap)) if cap else twin.lm_head
    if isinstance(part, HyperConnection):
        return lambda rows: twin.model.hc_head(rows.view(*IDS.shape, part.num_streams, -1)).flatten(0, 1)
    if part.stream_scale:
        return layer_without_attention(twin, part.stream_scale.name.rpartition(".")[0])
    body = attrgetter(".".join(next(parts_of(part.body, Linear)).module.split(".")[:4]))(twin)
    given = {}
    with body.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True), torch.no_grad():
        twin(IDS, use_cache=False)  # it shows the masks and the angles that the module takes
    given.pop("hidden_states", None)
    if given.get("prev_topk_indices") is not None:  # the choice that it may share is that of the last rows tested
        given["prev_topk_indices"] = twin.last_choice

    def outputs_of(rows):
        inputs = norm(part.before, rows).view(*IDS.shape, -1)
        outputs = body(inputs, **given)
        if (shared := getattr(part.body, "shared", None)) and "shared_mlp" in shared.down.module:
            outputs = outputs + attrgetter(shared.down.module.rpartition(".")[0])(twin)(inputs)  # it lies beside them
        if "prev_topk_indices" in given:
            twin.last_choice = outputs[2]
        outputs = outputs[0] if isinstance(outputs, tuple) else outputs
        return part.scale * norm(part.after, outputs.reshape(rows.shape))

    def with_streams(rows):
        streams = rows.view(*IDS.shape, part.streams.num_streams, -1)
        writing, mix, read = attrgetter(part.streams.projection.name.removesuffix(".fn"))(twin)(streams)
        return (writing[..., None] * outputs_of(read)[:, :, None] + mix.mT @ streams).view_as(rows)

    return with_streams if part.streams else lambda rows: rows + outputs_of(rows)


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **FAMILIES[request.param])


@pytest.mark.parametrize("folder", FAMILIES, indirect=True)
def test_each_operation_has_the_gradient_of_its_twin(folder):
    torch.manual_seed(0)
    twin = load_reference(folder)
    model = exact.patch(copy.deepcopy(twin), **PRECISE)
    checked = []
    for part, compute in operations_of(model):
        num_streams = 1 if isinstance(part, Norm | Linear) else getattr(twin.config, "hc_mult", 1)
        rows = torch.randn(IDS.numel(), num_streams * twin.config.hidden_size)
        ours, theirs = rows.clone().requires_grad_(), rows.clone().requires_grad_()
        outputs = compute(ours)
        gradient = torch.randn_like(outputs)
        outputs.backward(gradient)
        twin_of(part, twin)(theirs).backward(gradient)
        assert relative_error(ours.grad, theirs.grad) < 1e-4, part
        assert_same_gradients(model, twin, tolerance=2e-4)
        model.zero_grad()
        twin.zero_grad()
        checked.append(type(part))
    merges = [HyperConnection] * hasattr(twin.config, "hc_mult")
    per_layer = 1 if twin.config.model_type == "nemotron_h" else 2
    assert checked == [Branch] * per_layer * twin.config.num_hidden_layers + merges + [Norm, Linear]


@pytest.mark.parametrize("folder", ["llama3", "gemma3", "qwen3.5"], indirect=True)
def test_each_gradient_is_the_slope_of_the_kernels_themselves(folder):
    torch.manual_seed(0)
    for part, compute in operations_of(exact.patch(load_reference(folder), **PRECISE)):
        rows = torch.randn(IDS.numel(), 72, requires_grad=True)
        outputs = compute(rows)
        weights = torch.randn_like(outputs)
        outputs.backward(weights)
        step = 1e-3 * rows.grad / rows.grad.std()
        with torch.no_grad():
            rise = ((compute(rows + step) - compute(rows - step)).double() * weights).sum() / 2
        assert float(rise) == pytest.approx(float((rows.grad * step).sum()), rel=1e-2), part


@pytest.mark.parametrize("folder", ["gemma3", "granite-moe", "deepseek-v3", "glm-5.2", "qwen3.5-moe"], indirect=True)
def test_a_packed_batch_has_the_whole_gradient_of_transformers_without_running_its_modules(folder):
    twin = load_reference(folder)
    model = exact.patch(copy.deepcopy(twin), **PRECISE).train()
    model.gradient_checkpointing_enable()
    called = []
    for layer in model.model.layers:
        for module in layer.children():
            module.register_forward_hook(lambda module, *_: called.append(module))
    positions = torch.arange(IDS.shape[1]).repeat(1, 2)
    exact.logprobs(model, IDS.view(1, -1), position_ids=positions, temperature=0.8).sum().backward()
    plain_logprobs(twin, IDS, 0.8).sum().backward()
    assert_same_gradients(model, twin)
    assert not called


@pytest.mark.parametrize("folder", ["qwen3-moe", "gpt-oss", "glm-4.5", "deepseek-v4"], indirect=True)
def test_the_loss_that_balances_experts_is_that_of_transformers(folder):
    twin = load_reference(folder)
    twin.config.router_aux_loss_coef = twin.router_aux_loss_coef = 5.0
    model = exact.patch(copy.deepcopy(twin), **PRECISE)
    mask = (torch.arange(70) < torch.tensor([[70], [41]])).long()
    given = {"attention_mask": mask, "labels": IDS.where(mask > 0, -100), "output_router_logits": True}
    ours, expected = model(IDS, **given), twin(IDS, **given)
    assert (ours.aux_loss is None) == (expected.get("aux_loss") is None)
    assert ours.loss.item() == pytest.approx(expected.loss.item(), rel=1e-4)
    for one, other in zip(ours.router_logits, expected.router_logits, strict=True):
        assert relative_error(one[mask.flatten() > 0], other[mask.flatten() > 0]) < 1e-4
    ours.loss.backward()
    expected.loss.backward()
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("folder", ["phi3", "qwen3.5", "qwen3-next-dense"], indirect=True)
def test_an_adapter_alone_gets_the_gradient_of_peft(folder):
    twin = adapted_model(folder)
    model = exact.patch(copy.deepcopy(twin), **PRECISE)
    exact.logprobs(model, IDS).sum().backward()
    plain_logprobs(twin, IDS).sum().backward()
    assert_same_gradients(model, twin)
    assert all("lora_" in name for name in gradients(model))


@pytest.mark.parametrize(("compute_dtype", "least"), [("float32", 0.999), ("bfloat16", 0.99)])
def test_the_gradient_under_rounding_points_the_way_of_float32(compute_dtype, least, tiny_folder):
    twin = load_reference(tiny_folder)
    model = exact.patch(copy.deepcopy(twin), compute_dtype=compute_dtype, device="cpu")
    exact.logprobs(model, IDS).sum().backward()
    plain_logprobs(twin, IDS).sum().backward()
    for ours, expected in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.cosine_similarity(ours.grad.flatten(), expected.grad.flatten(), 0) > least


@pytest.mark.parametrize("kv_dtype", ["float16", "fp8"])
def test_rounding_kv_loses_no_small_gradient(kv_dtype, tiny_folder):
    """Both types flush 2 ** -60 to zero. A power of two scales a gradient in float32 without changing its digits."""
    model = exact.patch(load_reference(tiny_folder), compute_dtype="float32", kv_dtype=kv_dtype, device="cpu")
    attention = model.model.layers[0].self_attn
    weights = attention.k_proj.weight, attention.v_proj.weight
    usual, small = (torch.autograd.grad(exact.logprobs(model, IDS).sum() * scale, weights) for scale in (1, 2**-60))
    for ours, expected in zip(small, usual, strict=True):
        assert relative_error(ours * 2**60, expected) < 1e-6


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_the_log_softmax_has_the_values_and_the_gradient_of_torchs(temperature):
    torch.manual_seed(0)
    logits = (5 * torch.randn(3, 21, VOCAB_SIZE)).requires_grad_()
    twin = logits.detach().double().requires_grad_()
    ids = torch.randint(VOCAB_SIZE, (3, 20))
    weights = torch.randn(3, 20)
    ours = exact.logprobs_from_logits(logits[:, :-1], ids, temperature)
    expected = (twin[:, :-1] / temperature).log_softmax(2).gather(2, ids[..., None])[..., 0]
    (ours * weights).sum().backward()
    (expected * weights).sum().backward()
    assert relative_error(ours, expected) < 1e-6
    assert relative_error(logits.grad, twin.grad) < 1e-6


def test_the_delta_rule_in_chunks_equals_the_recurrence():
    torch.manual_seed(0)
    queries, keys = torch.nn.functional.normalize(torch.randn(2, 150, 3, 8, dtype=torch.float64), dim=3)
    values = torch.randn(150, 3, 5, dtype=torch.float64)
    betas, rates = torch.rand(2, 150, 3, dtype=torch.float64)
    log_decays = -rates * torch.tensor([0.01, 1, 900])  # the last head forgets at once
    state = torch.zeros(3, 8, 5, dtype=torch.float64)
    expected = []
    for query, key, value, beta, log_decay in zip(queries, keys, values, betas, log_decays, strict=True):
        state = state * log_decay.exp()[:, None, None]
        state = state + key[:, :, None] * (beta[:, None] * (value - (key[:, :, None] * state).sum(1)))[:, None]
        expected.append((query[:, :, None] * state).sum(1))
    outputs = recur(queries, keys, values, betas, log_decays, has_delta_rule=True)
    torch.testing.assert_close(outputs, torch.stack(expected))
