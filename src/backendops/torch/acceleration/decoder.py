"""The fused forward of Llama-style decoders."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .architectures import DecoderArchitecture, find_architecture, get_activation_name
from .compute_modes import compute_in_float32, to_float32
from .decoder_layer import Batch, DecoderLayer, apply_layer, is_decoding_step, run_decoding_step
from .kv_cache import CacheWriter, create_cache, get_past_length
from .layernorm import Norm, read_norm
from .module_checks import require_unmodified
from .patch import UnsupportedError
from .projection import Projection
from .required_positions import get_required_positions
from .stack import StackPatch, is_checkpointed, run_checkpointed
from .token_layout import AttentionSettings, TokenLayout

# Some tokenizers return `token_type_ids`, which these models ignore.
DECODER_ARGUMENTS = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "use_cache",
    "token_type_ids",
)


class DecoderPatch(StackPatch):
    def plan(self, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        model = self.module
        arguments = self.bind_arguments(args, kwargs)
        cache = self.pop_cache(arguments)
        self.require_fusable_arguments(arguments, DECODER_ARGUMENTS)
        layers = self.get_layers()
        require_unmodified(model.norm, self.get_reference().submodule_types["norm"])
        final_norm = read_norm(model.norm)

        use_cache = arguments.get("use_cache", model.config.use_cache)
        use_cache = use_cache and not any(is_checkpointed(layer.module) for layer in layers)
        if cache is not None and not use_cache:
            raise UnsupportedError("a cache is passed, and use_cache is off")
        past_length = 0 if cache is None else get_past_length(cache)
        shape = self.get_batch_shape(arguments)
        is_read = self.find_read_positions(shape) if layers else None
        layout = self._plan_layout(arguments, shape, past_length, use_cache)
        if use_cache and cache is None:
            cache = create_cache(model.config)
        return partial(
            self._run, arguments, layers, final_norm, layout, is_read, cache, past_length
        )

    def read_layers(self) -> list[DecoderLayer]:
        config = self.module.config
        modules = list(self.module.layers)[: config.num_hidden_layers]
        self.require_known_structure(modules)
        if not getattr(config, "is_causal", True):
            raise UnsupportedError("config.is_causal is False")
        architecture = find_architecture(self.module, "Model")
        assert isinstance(architecture, DecoderArchitecture)
        return [
            self._read_layer(architecture, index, module) for index, module in enumerate(modules)
        ]

    def _read_layer(
        self, architecture: DecoderArchitecture, index: int, layer: Any
    ) -> DecoderLayer:
        attention = layer._modules["self_attn"]
        if not attention.is_causal:
            raise UnsupportedError("an attention module's is_causal is False")
        modules = layer._modules | attention._modules | layer._modules["mlp"]._modules
        qk_norms = None
        if architecture.has_qk_norm:
            qk_norms = read_norm(modules["q_norm"]), read_norm(modules["k_norm"])

        def join(*names: str) -> Projection:
            return self.plan_projection(index, names[0], *[modules[name] for name in names])

        qkv = join("q_proj", "k_proj", "v_proj")
        return DecoderLayer(
            module=layer,
            cache_index=attention.layer_idx,
            attention_norm=read_norm(modules["input_layernorm"]),
            qkv=qkv,
            qk_norms=qk_norms,
            head_width=attention.head_dim,
            head_counts=[width // attention.head_dim for width in qkv.widths],
            attention=AttentionSettings(
                scale=attention.scaling,
                dropout=attention.attention_dropout if attention.training else 0.0,
                causal=True,
                window=architecture.get_window(self.module.config, index),
            ),
            attention_output=join("o_proj"),
            mlp_norm=read_norm(modules["post_attention_layernorm"]),
            gate_up=join("gate_proj", "up_proj"),
            activation=get_activation_name(modules["act_fn"]),
            down=join("down_proj"),
        )

    def _plan_layout(
        self, arguments: dict[str, Any], shape: tuple[int, int], past_length: int, use_cache: bool
    ) -> TokenLayout:
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        if positions is not None and positions.shape not in (shape, (1, shape[1])):
            raise UnsupportedError("position_ids does not have the shape (batch, length)")
        if mask is None and positions is not None and not use_cache:
            return TokenLayout(shape, None, starts=_find_sequence_starts(positions, shape))
        key_mask = self.read_key_mask(mask, (shape[0], past_length + shape[1]))
        if key_mask is None:
            return TokenLayout(shape, None)
        required = np.zeros(shape, bool)
        if get_required_positions() is None:
            # A loss on the logits reads the position before each token, and `generate` the last.
            required[:, -1] = True
            required[:, :-1] = key_mask[:, past_length + 1 :]
        return self.build_layout(shape, key_mask, required)

    def _run(
        self,
        arguments: dict[str, Any],
        layers: list[DecoderLayer],
        final_norm: Norm,
        layout: TokenLayout,
        is_read: NDArray[np.bool_] | None,
        cache: Any,
        past_length: int,
    ) -> Any:
        model = self.module
        embeddings = arguments.get("inputs_embeds")
        if embeddings is None:
            embeddings = model.embed_tokens(arguments["input_ids"])
        dtype, embeddings = embeddings.dtype, to_float32(embeddings)
        positions = arguments.get("position_ids")
        if positions is None:
            positions = torch.arange(past_length, past_length + layout.shape[1])[None]
        # transformers repeats each angle in both halves of a head.
        cos, sin = (
            layout.pack(table.chunk(2, -1)[0])[:, None]
            for table in model.rotary_emb(embeddings, positions)
        )
        writer = None if cache is None else CacheWriter(cache, dtype)
        batch = Batch(layout, cos, sin, writer, past_length)
        output_layout, rows = layout.select(is_read)
        with compute_in_float32(self.options.precision) as precision:
            x = final_norm(*_apply_layers(layers, batch, rows, layout.pack(embeddings), precision))
        output = self.get_reference().output_type(
            last_hidden_state=self.unpack_output(output_layout, x, dtype),
            **{self.cache_name: cache},
        )
        return output if self.returns_dict(arguments) else output.to_tuple()


def _apply_layers(
    layers: list[DecoderLayer], batch: Batch, rows: Tensor | None, x: Tensor, precision: str
) -> tuple[Tensor, Tensor | None]:
    """Return two tensors whose sum is the last layer's output, at the tokens `rows` or all."""
    if rows is None and is_decoding_step(layers, batch):
        return run_decoding_step(layers, batch, x)
    residual = None
    for layer in layers:
        function = partial(apply_layer, layer, batch, rows if layer is layers[-1] else None)
        if is_checkpointed(layer.module):
            x = x if residual is None else x + residual
            x, residual = run_checkpointed(layer.module, precision, function, x)
        else:
            x, residual = function(x, residual)
    return x, residual


def _find_sequence_starts(positions: Tensor, shape: tuple[int, int]) -> NDArray[np.bool_] | None:
    """With no mask or cache, transformers starts a sequence wherever positions do not step by 1."""
    starts = np.ones(shape, bool)
    starts[:, 1:] = (positions.diff() != 1).numpy()
    return starts if starts[:, 1:].any() else None
