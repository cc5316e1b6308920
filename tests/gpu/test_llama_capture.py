"""The language model example's captured decoding step."""

import weakref
from types import SimpleNamespace

import pytest

import backendops as bo
from tests.examples.tiny_llama import IDS, save_model, torch
from tests.gpu.replay import assert_replays_match_calls

# isort: split
import llama_model
from llama import Llama


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_replayed_logits_equal_eager_calls(tmp_path, precision, gpu, monkeypatch):
    save_model(tmp_path, "qwen3 windows")
    model = Llama(tmp_path, precision)
    monkeypatch.setattr(llama_model, "MIN_KEY_COUNT", 4)

    def run(wrap):
        monkeypatch.setattr(
            llama_model, "bo", SimpleNamespace(capture=wrap, use_backend=bo.use_backend)
        )
        cache = model.new_cache(12)
        return [model.next_logits([x], cache, start) for start, x in enumerate(IDS + IDS[:3])]

    # The key count is 4 for three steps, then 8 and 16 for four each. Two of each run Python.
    assert_replays_match_calls(run, 5)


def test_a_shrinking_batch_matches_transformers(tmp_path, gpu):
    reference, prompts = save_model(tmp_path), [IDS[:2], IDS, IDS[4:]]
    options = {"max_new_tokens": 8, "eos_token_id": None}
    outputs = [reference.generate(torch.tensor([x]), **options)[0, -8:].tolist() for x in prompts]
    stop_id = outputs[0][3]
    expected = [ids[: [*ids, stop_id].index(stop_id)] for ids in outputs]
    assert Llama(tmp_path).generate_batch(prompts, 8, stop_ids=[stop_id]) == expected


def test_graphs_do_not_keep_the_cache_alive(tmp_path, gpu):
    save_model(tmp_path)
    model = Llama(tmp_path)
    cache = model.new_cache(8)
    assert len(list(model.resume(IDS[:2], 5, cache, 0))) == 5
    reference = weakref.ref(cache)
    del cache
    assert reference() is None
