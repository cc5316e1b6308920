"""An accelerated model follows later changes, and leaves what it does not know to the original."""

import copy
import gc
import io
import sys
import weakref

import numpy as np
import pytest

from tests.torch.tiny_models import (
    accelerate_copy,
    add_lora,
    assert_close,
    assert_same_training,
    bt,
    build_batch,
    build_model,
    compute_relative_error,
    expect_fallback,
    torch,
    transformers,
)

MODELS = [("Llama", "ForCausalLM"), ("Bert", "ForMaskedLM")]


def compute_logits(model, **kwargs):
    with torch.no_grad():
        return model.eval()(build_batch("dense")["input_ids"], **kwargs).logits


def find_module(model, *suffixes):
    return next(module for name, module in model.named_modules() if name.endswith(suffixes))


def step_fused_optimizer(linear):
    linear.weight.grad = torch.ones_like(linear.weight)
    torch.optim.AdamW([linear.weight], lr=0.3, fused=True).step()


WEIGHT_CHANGES = {
    "in_place": lambda linear: linear.weight.detach().mul_(-2),
    "data": lambda linear: linear.weight.data.mul_(-2),
    "one_element": lambda linear: linear.weight.data[3].__setitem__(5, 30.0),
    "assigned_data": lambda linear: setattr(linear.weight, "data", -2 * linear.weight.data),
    "transposed": lambda linear: setattr(linear.weight, "data", linear.weight.data.T),
    "parameter": lambda linear: setattr(linear, "weight", torch.nn.Parameter(-2 * linear.weight)),
    "numpy": lambda linear: linear.weight.detach().numpy().fill(0.1),
    "dlpack": lambda linear: np.from_dlpack(linear.weight.detach()).fill(0.1),
    "storage": lambda linear: linear.weight.untyped_storage().fill_(0),
    "bias": lambda linear: linear.bias.data.add_(3),
    "state_dict": lambda linear: linear.load_state_dict({"weight": torch.eye(32)}, strict=False),
    "optimizer": step_fused_optimizer,
}


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_packed_weights_follow_a_change(change):
    original = build_model("Llama")
    model = accelerate_copy(original, "int8")
    before = compute_logits(model)
    for each_model in (model, original):
        WEIGHT_CHANGES[change](find_module(each_model, "o_proj"))
    actual = compute_logits(model)
    assert torch.equal(actual, compute_logits(accelerate_copy(original, "int8")))
    assert not torch.equal(actual, before)


def back_by_numpy(weight):
    array = weight.detach().numpy().copy()
    weight.data = torch.from_numpy(array)
    return array


@pytest.mark.parametrize(
    "create_alias",
    [
        lambda weight: weight.detach()[:],
        lambda weight: weight.detach().numpy(),
        lambda weight: np.from_dlpack(weight.requires_grad_(False)),
        lambda weight: weight.share_memory_().detach(),
        back_by_numpy,
    ],
)
def test_packed_weights_follow_a_write_through_an_older_alias(create_alias):
    model = build_model("Llama")
    alias = create_alias(find_module(model, "o_proj").weight)
    before = compute_logits(bt.accelerate(model, "int8"))
    alias[2, 3] = 30
    actual = compute_logits(model)
    assert torch.equal(actual, compute_logits(copy.deepcopy(model)))
    assert not torch.equal(actual, before)


def test_tied_weights_are_each_packed_again():
    model = build_model("Llama")
    first, second = (layer.self_attn.o_proj for layer in model.model.layers)
    second.weight = first.weight
    compute_logits(bt.accelerate(model, "int8"))
    first.weight.data.neg_()
    assert torch.equal(compute_logits(model), compute_logits(copy.deepcopy(model)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unchanged_weights_are_neither_packed_again_nor_read(dtype, tmp_path, monkeypatch):
    build_model("Llama").to(dtype).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)  # it maps the file
    expected = compute_logits(bt.accelerate(model, "int8"))
    monkeypatch.setattr("backendops.torch.acceleration.packed_weights.prepare_gemm", None)
    if sys.platform == "linux":
        monkeypatch.setattr("backendops.torch.acceleration.weight_versions._compute_checksum", None)
    assert torch.equal(compute_logits(model), expected)


def test_merged_disabled_and_switched_adapters():
    peft = pytest.importorskip("peft")
    original = add_lora(build_model("Llama"))
    config = peft.LoraConfig(r=2, target_modules=["k_proj", "up_proj"], init_lora_weights=False)
    original.add_adapter("other", config)
    model = accelerate_copy(original, "bfloat16")
    results = []
    for change in [
        lambda model: None,
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.disable_adapter_layers(),
        lambda model: model.enable_adapter_layers(),
        lambda model: model.merge_and_unload(),
    ]:
        for each_model in (model, original):
            change(each_model)
        with expect_fallback(None):
            results.append(compute_logits(model))
        assert compute_relative_error(results[-1], compute_logits(original)) < 0.03
    assert compute_relative_error(results[0], results[5]) > 0.1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "has a bias"),
        ({"use_rslora": True}, None),
    ],
)
def test_variants_of_lora(settings, reason):
    original = add_lora(build_model("Llama"), **settings)
    assert_same_training(accelerate_copy(original), original, build_batch("left"), reason)


@pytest.mark.parametrize(
    ("suffixes", "kind"),
    [
        (("layers.1", "layer.1"), "forward_pre"),
        (("layers.1", "layer.1"), "replaced_forward"),
        (("v_proj", "value"), "forward"),
        (("v_proj", "value"), "replaced_forward"),
        (("act_fn",), "full_backward"),
        (("model.norm", "encoder"), "forward"),
    ],
)
@pytest.mark.parametrize(("prefix", "task"), MODELS)
def test_hooks_and_replaced_forwards(prefix, task, suffixes, kind):
    def double(value):
        if isinstance(value, tuple):
            return (2 * value[0], *value[1:])
        return type(value)(last_hidden_state=2 * value[0]) if isinstance(value, dict) else 2 * value

    original = build_model(prefix, task)
    model = accelerate_copy(original)
    for each_model in (model, original):
        module = find_module(each_model, *suffixes)
        if kind == "replaced_forward":
            module.forward = lambda *args, f=module.forward, **kwargs: double(f(*args, **kwargs))
        elif kind == "full_backward":
            module.register_full_backward_hook(lambda module, grads, _: double(grads))
        elif kind == "forward":
            module.register_forward_hook(lambda module, args, output: double(output))
        else:
            module.register_forward_pre_hook(lambda module, args: double(args))
    reason = "was replaced" if kind == "replaced_forward" else "has a hook"
    assert_same_training(model, original, build_batch(), reason)


def test_a_global_hook_sees_every_module():
    original = build_model("Llama")
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda x, *_: calls.append(type(x))):
        model = accelerate_copy(original)
        calls.clear()
        for each_model in (model, original):
            each_model(**build_batch())
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]


@pytest.mark.parametrize(("prefix", "task"), MODELS)
def test_requested_hidden_states(prefix, task):
    original = build_model(prefix, task)
    model, batch = accelerate_copy(original), build_batch()
    actual, expected = (x(**batch, output_hidden_states=True) for x in (model, original))
    assert_close((actual.loss, actual.hidden_states), (expected.loss, expected.hidden_states))
    assert_same_training(model, original, batch)  # later calls are fused again


def test_a_subclass_with_its_own_forward():
    class SummingLlama(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.loss = output.loss + output.logits.square().mean()
            return output

    original = SummingLlama(build_model("Llama").config)
    assert_same_training(accelerate_copy(original), original, build_batch())


def test_a_custom_loss_function():
    original = build_model("Llama")
    original.loss_function = lambda logits, **_: logits.square().mean()
    assert_same_training(accelerate_copy(original), original, build_batch(), "the loss is not")


@pytest.mark.parametrize("prefix", ["Gemma", "Granite", "Olmo2"])
def test_architectures_that_only_resemble_llama(prefix):
    original = build_model(prefix, head_dim=8)
    assert_same_training(accelerate_copy(original), original, build_batch())


@pytest.mark.parametrize("is_changed_first", [False, True])
@pytest.mark.parametrize("target", ["rotate_half", "LlamaMLP.forward", "LlamaRMSNorm.forward"])
def test_a_transformers_that_computes_something_else(target, is_changed_first, monkeypatch):
    original = build_model("Llama")
    model = None if is_changed_first else accelerate_copy(original)
    target = f"transformers.models.llama.modeling_llama.{target}"
    monkeypatch.setattr(target, lambda *args: args[-1].tanh())
    reason = "other results" if is_changed_first and "half" in target else "was replaced"
    assert_same_training(model or accelerate_copy(original), original, build_batch(), reason)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.set_attn_implementation("eager"), "eager"),
        (lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()), "Tanh"),
        (lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0), None),
        (lambda model: setattr(model.model, "layers", model.model.layers[:1]), None),
        (lambda model: model.resize_token_embeddings(48, mean_resizing=False), None),
        (lambda model: torch.nn.utils.parametrizations.weight_norm(model.lm_head), "Parametrized"),
        (lambda model: model.double(), "float32"),
    ],
)
def test_a_changed_model(change, reason):
    original = build_model("Llama")
    model = accelerate_copy(original)
    for each_model in (model, original):
        torch.manual_seed(0)
        change(each_model)
    assert_same_training(model, original, build_batch("left"), reason)


def test_masks_and_caches_without_a_fused_path():
    original = build_model("Llama").eval()
    model = accelerate_copy(original)
    mask = torch.ones(3, 1, 7, 7, dtype=torch.bool)
    with expect_fallback("attention_mask"):
        assert_close(*(compute_logits(x, attention_mask=mask) for x in (model, original)))
    settings = {"max_new_tokens": 4, "cache_implementation": "static"}
    ids = build_batch("dense")["input_ids"]
    with expect_fallback("StaticCache"):
        assert torch.equal(model.generate(ids, **settings), original.generate(ids, **settings))


def test_parameters_and_the_random_state_are_untouched():
    model = build_model("Llama")
    parameters, values = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    assert bt.accelerate(model, "int8") is model
    compute_logits(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameters[name] is x for name, x in model.named_parameters())
    assert_close(model.state_dict(), values, 0)


def test_copies_and_saved_models(tmp_path):
    model = bt.accelerate(build_model("Llama"), "int8")
    expected = compute_logits(model)
    file = io.BytesIO()
    torch.save(model, file)
    model.save_pretrained(tmp_path)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    copies.append(
        bt.accelerate(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "int8")
    )
    find_module(model, "o_proj").weight.data.zero_()
    for each_copy in copies:
        assert torch.equal(compute_logits(each_copy), expected)


@pytest.mark.parametrize("task", ["Model", "ForCausalLM"])
def test_a_shallow_copy_runs_its_own_submodules(task):
    original, batch = build_model("Llama", task), build_batch("dense")
    if task == "Model":
        del batch["labels"]
    source = accelerate_copy(original)
    model = copy.copy(source)
    model._modules = model._modules.copy()
    for each_model in (model, original):
        torch.manual_seed(0)
        if task == "Model":
            each_model.embed_tokens = torch.nn.Embedding(40, 32)
        else:
            each_model.lm_head = torch.nn.Linear(32, 40)
    expected = original(**batch)[0]
    assert not torch.allclose(source(**batch)[0], expected)
    del source
    assert_close(model(**batch)[0], expected)


def test_torch_compile_and_export():
    original = build_model("Llama")
    model = accelerate_copy(original)
    model.compile(backend="eager")
    assert_same_training(model, original, build_batch("left"))
    ids = build_batch("dense")["input_ids"]
    exported = torch.export.export(accelerate_copy(original).eval(), (ids,), {"use_cache": False})
    assert_close(exported.module()(ids, use_cache=False).logits, compute_logits(original))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.mlp.register_forward_hook(lambda module, args, output: -output),
        lambda layer: setattr(layer.mlp, "forward", torch.tanh),
        lambda layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
        lambda layer: setattr(layer.self_attn, "scaling", 2.0),
        lambda layer: setattr(layer.self_attn.config, "sliding_window", 2),
        lambda layer: layer.self_attn.q_proj.scale_layer(5),
        lambda layer: layer.self_attn.q_proj.lora_B["default"].weight.data.mul_(5),
        lambda layer: layer.input_layernorm.weight.data.neg_(),
    ],
)
def test_a_change_between_two_calls_without_gradients(change):
    original = add_lora(build_model("Mistral"))
    model = accelerate_copy(original)
    before = compute_logits(model)
    for each_model in (model, original):
        change(find_module(each_model, "layers.1"))
    assert_close(compute_logits(model), compute_logits(original))
    assert compute_relative_error(compute_logits(model), before) > 0.01


def test_deleting_the_model_frees_its_weights_without_a_garbage_collection():
    model = bt.accelerate(build_model("Llama"), "int8")
    compute_logits(model)
    reference = weakref.ref(find_module(model, "o_proj"))
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
