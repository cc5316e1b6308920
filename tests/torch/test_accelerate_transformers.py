"""Accelerated transformers give the original's losses, gradients and tokens, on the fused path."""

import copy

import pytest

from tests.torch.tiny_models import (
    DECODERS,
    ENCODERS,
    MASKS,
    accelerate_copy,
    add_lora,
    assert_close,
    assert_same_training,
    bt,
    build_batch,
    build_model,
    compute_loss_and_grads,
    compute_relative_error,
    expect_fallback,
    torch,
)

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


@pytest.mark.parametrize(
    ("prefix", "has_lora"), [*((x, False) for x in DECODERS), ("Llama", True), ("Qwen3", True)]
)
def test_causal_loss_and_gradients(prefix, has_lora):
    original = add_lora(build_model(prefix)) if has_lora else build_model(prefix)
    model = accelerate_copy(original)
    for padding in MASKS:
        batch = build_batch(padding)
        assert_same_training(model, original, batch)
        assert_same_training(model, original, batch | {"labels": batch["input_ids"]})
    assert_same_training(model, original, batch | {"num_items_in_batch": 30, "use_cache": False})


def test_any_backend_computes_it(backend):
    original = add_lora(build_model("Llama"))
    assert_same_training(accelerate_copy(original), original, build_batch())


@pytest.mark.parametrize("prefix", [*ENCODERS, "Llama"])
def test_classifier_loss_and_gradients(prefix):
    original = build_model(prefix, "ForSequenceClassification")
    model = accelerate_copy(original)
    for padding in MASKS:
        batch = build_batch(padding) | {"labels": torch.tensor([0, 1, 1])}
        assert_same_training(model, original, batch)
    # A decoder reads the last id that is not the padding token, even if it is masked.
    assert_same_training(model, original, batch | {"input_ids": build_batch("dense")["input_ids"]})


@pytest.mark.parametrize("task", ["ForMaskedLM", "ForTokenClassification", "ForQuestionAnswering"])
@pytest.mark.parametrize("prefix", ["Bert", "DistilBert"])
def test_losses_that_read_padded_positions(prefix, task):
    original = build_model(prefix, task)
    model = accelerate_copy(original)
    for padding in MASKS:
        batch = build_batch(padding)
        batch["labels"] = (batch["input_ids"] % 2).where(torch.arange(7) != 5, -100)
        if task == "ForQuestionAnswering":
            del batch["labels"]
            batch["start_positions"] = batch["end_positions"] = torch.tensor([0, 1, 2])
        assert_same_training(model, original, batch)


def test_padding_is_not_computed():
    model = accelerate_copy(build_model("Bert", "Model"))
    batch = build_batch()
    hidden = model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    padding = hidden[batch["attention_mask"] == 0]
    assert (padding == padding[0]).all()
    assert padding[0].std() > 0  # so that normalizing it gives no NaN


def build_partly_read_model(prefix, padding):
    """Return a causal model and a batch with prompts, or a classifier and its batch."""
    batch = build_batch(padding)
    if prefix in DECODERS:
        batch["labels"][:, :4] = -100
        return build_model(prefix), batch
    batch["labels"] = torch.tensor([0, 1, 1])
    return build_model(prefix, "ForSequenceClassification"), batch


def list_saved_row_counts(model, batch):
    """Return the row count of each saved activation of the MLP, whose width is 48."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        model(**batch)
    return [x.shape[-2] for x in saved if x.grad_fn and x.ndim > 1 and x.shape[-1] == 48]


@pytest.mark.parametrize("prefix", ["Llama", *ENCODERS])
def test_the_last_mlp_computes_only_the_positions_that_the_head_reads(prefix):
    original, batch = build_partly_read_model(prefix, "right")
    model = accelerate_copy(original)
    row_counts = list_saved_row_counts(model, batch)
    assert (row_counts[0], row_counts[-1]) == (15, 4 if prefix == "Llama" else 3)
    assert_same_training(model, original, batch)


@pytest.mark.parametrize(
    ("prefix", "path"),
    [("Llama", "model"), ("Bert", "bert"), ("Bert", "bert.pooler"), ("Roberta", "classifier")],
)
def test_a_hook_between_the_last_layer_and_the_head_gets_every_token(prefix, path):
    def record_tokens(module, inputs, output):
        tokens.append((output if module is model.base_model else inputs)[0])

    tokens = []
    original, batch = build_partly_read_model(prefix, "dense")
    for model in accelerate_copy(original), original:
        model.get_submodule(path).register_forward_hook(record_tokens)
        model(**batch)
    assert_close(*tokens)


def test_a_loss_on_padded_outputs_turns_padding_removal_off(caplog):
    original = build_model("Bert", "Model")
    model = accelerate_copy(original)
    batch = build_batch()
    inputs = batch["input_ids"], batch["attention_mask"]
    model(*inputs)[0].mean().backward()
    assert "reads BertModel's outputs at padded positions" in caplog.text
    for exact in (model, copy.deepcopy(model), accelerate_copy(original, remove_padding=False)):
        assert_close(exact(*inputs)[0], original(*inputs)[0])


class MeanPoolingHead(torch.nn.Module):
    """It reads padded positions, and recomputes its encoder in backward."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask, labels=None):
        def encode():
            return self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]

        return torch.utils.checkpoint.checkpoint(encode, use_reentrant=False).mean(1)


def test_an_unknown_head_gets_every_position():
    original = MeanPoolingHead(add_lora(build_model("Bert", "Model")))
    model = accelerate_copy(original)
    inputs = build_batch()["input_ids"], build_batch()["attention_mask"]
    with expect_fallback(None):
        actual, expected = model(*inputs), original(*inputs)
    assert_close(actual, expected)
    actual.sum().backward()
    assert (
        compute_relative_error(accelerate_copy(original, remove_padding=True)(*inputs), expected)
        > 0.1
    )


def test_outputs_can_be_changed_in_place():
    model = accelerate_copy(build_model("Bert", "Model"))
    with torch.no_grad():
        hidden = model(build_batch()["input_ids"])[0]
    hidden += torch.ones(32, requires_grad=True)
    assert hidden.requires_grad


@pytest.mark.parametrize("padding", ["right", "left", "irregular"])
def test_a_loss_computed_from_the_logits(padding):
    original = build_model("Llama")
    batch = build_batch(padding)
    labels = batch.pop("labels")[:, 1:]
    actual, expected = (
        torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].mT, labels)
        for model in (accelerate_copy(original), original)
    )
    assert_close(actual, expected)


def test_logits_are_none_only_in_training_with_labels():
    original = build_model("Llama")
    batch = build_batch("dense")
    expected = original(**batch).logits
    assert accelerate_copy(original)(**batch).logits is None
    assert_close(accelerate_copy(original, return_logits=True)(**batch).logits, expected)
    assert_close(accelerate_copy(original).eval()(**batch).logits, expected)
    assert_close(accelerate_copy(original)(**batch, return_dict=False)[1], expected)


def test_sequences_packed_by_position_ids():
    original = build_model("Llama")
    batch = build_batch("dense") | {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 0, 1]])}
    del batch["attention_mask"]
    for use_cache in (False, True):
        assert_same_training(accelerate_copy(original), original, batch | {"use_cache": use_cache})


@pytest.mark.parametrize("prefix", DECODERS)
def test_generated_tokens(prefix):
    original = build_model(prefix).eval()
    model = accelerate_copy(original)
    for padding, beam_count in [("dense", 1), ("left", 1), ("irregular", 1), ("left", 3)]:
        batch = build_batch(padding) | {"max_new_tokens": 6, "num_beams": beam_count}
        del batch["labels"]
        with expect_fallback(None):
            actual = model.generate(**batch)
        assert torch.equal(actual, original.generate(**batch))


@pytest.mark.parametrize("variant", ["float32", "bfloat16", "float16", "lora"])
def test_decoding_steps_on_a_forked_and_cropped_cache(variant):
    original = build_model("Llama", "Model")
    original = add_lora(original) if variant == "lora" else original
    model = accelerate_copy(original.eval())
    dtype = getattr(torch, variant, torch.float32)
    model, original = model.to(dtype), original.to(dtype).float()
    ids = torch.randint(3, 40, (2, 80))

    def decode(each_model):
        def step(cache, start, stop):
            outputs.append(each_model(input_ids=ids[:, start:stop], **{name: cache})[0])
            views.append(cache.layers[1].values)

        outputs, views = [], []
        name, cache = list(each_model(input_ids=ids[:, :3], use_cache=True).items())[1]
        with torch.inference_mode():
            step(cache, 3, 4)
        step(cache, 4, 6)
        fork = copy.copy(cache)
        fork.layers = [copy.copy(layer) for layer in cache.layers]
        step(cache, 6, 7)
        step(fork, 9, 10)
        step(cache, 7, 78)  # longer than the spare capacity
        cache.crop(-2)
        step(cache, 0, 1)
        step(cache, 1, 2)
        return outputs + views

    with torch.no_grad(), expect_fallback(None):
        actual, expected = decode(model), decode(original)
    errors = [compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(errors) < {"bfloat16": 0.02, "float16": 0.003}.get(variant, 1e-5)
    assert {x.dtype for x in actual} == {dtype}
    assert actual[-1].data_ptr() == actual[-2].data_ptr()  # the last step copied nothing


def test_decoding_continues_on_a_slice_of_the_batch():
    original = build_model("Llama", "Model").eval()
    ids = torch.randint(3, 40, (2, 5))

    def decode(each_model):
        name, cache = list(each_model(input_ids=ids[:, :3], use_cache=True).items())[1]
        each_model(input_ids=ids[:, 3:4], **{name: cache})
        cache.batch_select_indices(slice(1))
        return each_model(input_ids=ids[:1, 4:], **{name: cache})[0]

    with torch.no_grad(), expect_fallback(None):
        torch.testing.assert_close(decode(accelerate_copy(original)), decode(original))


def test_norm_and_glu_outputs_are_not_saved_for_backward():
    model, saved = accelerate_copy(add_lora(build_model("Llama", "Model"))), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        model(input_ids=build_batch("dense")["input_ids"], use_cache=False)
    shapes = list({x.data_ptr(): x.shape for x in saved}.values())
    assert (21, 48) not in shapes
    # Each layer saves two residual sums and attention's output, and the final norm two summands.
    assert shapes.count((21, 32)) <= 2 * 3 + 2


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("prefix", ["Llama", "Bert"])
def test_checkpointing_replays_dropout_and_saves_less(prefix, use_reentrant):
    if prefix == "Bert":
        original = build_model(prefix, "ForMaskedLM", hidden_dropout_prob=0.2)
    else:
        original = build_model(prefix, attention_dropout=0.2)
    original.enable_input_require_grads()
    model = accelerate_copy(add_lora(original, lora_dropout=0.2), "int8")
    results, saved_counts = [], []
    for is_checkpointed in (False, True):
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        torch.manual_seed(3)
        with expect_fallback(None):
            results.append(compute_loss_and_grads(model, build_batch()))
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            model(**build_batch())
        saved_counts.append(len(saved))
    assert_close(*results)
    assert saved_counts[1] < saved_counts[0] / 2


@pytest.mark.parametrize("prefix", ["Llama", "Bert", "DistilBert"])
def test_each_dropout_module_takes_effect(prefix):
    """With a rate of 1, the original's result does not depend on the random masks."""
    original = add_lora(build_model(prefix, "Model"), lora_dropout=1e-9)
    batch = build_batch("dense")
    names = [name for name, x in original.named_modules() if isinstance(x, torch.nn.Dropout)]
    model = accelerate_copy(original)
    for name in names[: len(names) // 2]:
        for each_model in (model, original):
            each_model.get_submodule(name).p = 1.0
        with expect_fallback(None):
            assert_close(model(batch["input_ids"])[0], original(batch["input_ids"])[0])
        for each_model in (model, original):
            each_model.get_submodule(name).p = 0.0


def test_lora_dropout_gradient_matches_finite_differences():
    model = accelerate_copy(add_lora(build_model("Llama"), lora_dropout=0.3))
    torch.manual_seed(4)
    grads = compute_loss_and_grads(model, build_batch())
    parameters = {name: x for name, x in model.named_parameters() if x.requires_grad}
    norm = torch.cat([grads[name].flatten() for name in parameters]).norm()
    losses = []
    for step in (1e-2, -2e-2):
        for name, parameter in parameters.items():
            parameter.data += step * grads[name] / norm
        torch.manual_seed(4)
        losses.append(model(**build_batch()).loss.detach())
    assert_close((losses[0] - losses[1]) / 2e-2, norm, 5e-3)


@pytest.mark.parametrize(("precision", "max_error"), [("bfloat16", 0.03), ("int8", 0.1)])
@pytest.mark.parametrize("bias", ["none", "all"])
@pytest.mark.parametrize(("prefix", "task"), [("Qwen2", "ForCausalLM"), ("Bert", "ForMaskedLM")])
def test_lower_precisions(prefix, task, bias, precision, max_error):
    original = add_lora(build_model(prefix, task), bias=bias)
    with expect_fallback(None):
        actual = compute_loss_and_grads(accelerate_copy(original, precision), build_batch())
    expected = compute_loss_and_grads(original, build_batch())
    names = [name for name, grad in expected.items() if grad is not None and name != "loss"]
    actual, expected = (
        torch.cat([x[name].flatten() for name in names]) for x in (actual, expected)
    )
    assert 1e-4 < compute_relative_error(actual, expected) < max_error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("prefix", "task"), [("Llama", "ForCausalLM"), ("Bert", "ForMaskedLM")])
def test_half_precision_models_are_at_least_as_exact(prefix, task, dtype):
    original = build_model(prefix, task).to(dtype)
    model, exact = accelerate_copy(original), build_model(prefix, task).to(dtype).float()
    ids = build_batch("dense")["input_ids"]
    with expect_fallback(None), torch.no_grad():
        actual, expected, reference = (x.eval()(ids).logits for x in (model, original, exact))
    assert actual.dtype == dtype
    assert compute_relative_error(actual, reference) <= compute_relative_error(expected, reference)
    actual, reference = (compute_loss_and_grads(x.train(), build_batch()) for x in (model, exact))
    name = next(name for name in actual if name.endswith(("q_proj.weight", "query.weight")))
    assert actual[name].dtype == dtype
    assert compute_relative_error(actual[name], reference[name]) < 0.03


def test_autocast():
    original = add_lora(build_model("Llama"))
    with torch.autocast("cpu"), expect_fallback(None):
        loss = accelerate_copy(original)(**build_batch()).loss
    loss.backward()
    assert_close(loss, original(**build_batch()).loss, 0.01)


def test_accelerate_before_peft():
    model = add_lora(bt.accelerate(build_model("Llama")))
    assert_same_training(model, add_lora(build_model("Llama")), build_batch())
