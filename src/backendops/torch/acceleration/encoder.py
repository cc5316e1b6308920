"""The fused forward of BERT-style encoders."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .architectures import EncoderArchitecture, Path, find_architecture, get_activation_name
from .compute_modes import compute_in_float32, to_float32
from .layernorm import Norm, read_norm
from .lora import get_dropout_rate
from .module_checks import get_submodule, is_unmodified, require_unmodified
from .patch import UnsupportedError
from .projection import Projection
from .stack import StackPatch, is_checkpointed, run_checkpointed
from .token_layout import AttentionSettings, TokenLayout

_EMBEDDING_ARGUMENTS = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids")


class EncoderLayer(NamedTuple):
    module: Any
    qkv: Projection
    head_width: int
    attention: AttentionSettings
    attention_output: Projection
    attention_output_dropout: float
    attention_norm: Norm
    up: Projection
    down: Projection
    down_dropout: float
    output_norm: Norm


def apply_layer(layer: EncoderLayer, layout: TokenLayout, rows: Tensor | None, x: Tensor) -> Tensor:
    """With `rows`, the result has only the tokens at those indices."""
    q, k, v = (y.view(x.shape[0], -1, layer.head_width) for y in layer.qkv.compute_parts(x))
    attended = layout.attend(q, k, v, layer.attention)
    if rows is not None:
        attended, x = attended.index_select(0, rows), x.index_select(0, rows)
    attended = layer.attention_output(attended)
    x = layer.attention_norm(attended, x, dropout=layer.attention_output_dropout)
    y: Tensor = layer.output_norm(layer.down(layer.up(x)), x, dropout=layer.down_dropout)
    return y


class EncoderPatch(StackPatch):
    def plan(self, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        arguments = self.bind_arguments(args, kwargs)
        arguments.pop("use_cache", None)
        if "token_type_ids" not in self.__signature__.parameters:
            arguments.pop("token_type_ids", None)  # tokenizers return it, and DistilBERT ignores it
        self.require_fusable_arguments(arguments, (*_EMBEDDING_ARGUMENTS, "attention_mask"))
        layers = self.get_layers()
        layout = self._plan_layout(arguments, self.get_batch_shape(arguments))
        return partial(self._run, arguments, layers, layout)

    def read_layers(self) -> list[EncoderLayer]:
        model = self.module
        if any(getattr(model.config, name, False) for name in ("is_decoder", "is_causal")):
            raise UnsupportedError("the config makes the encoder causal")
        architecture = find_architecture(model, "Model")
        assert isinstance(architecture, EncoderArchitecture)
        name = architecture.layers[0]
        require_unmodified(model._modules[name], self.get_reference().submodule_types[name])
        modules = list(get_submodule(model, architecture.layers))
        self.require_known_structure(modules)
        return [
            self._read_layer(architecture, index, module) for index, module in enumerate(modules)
        ]

    def _read_layer(self, paths: EncoderArchitecture, index: int, layer: Any) -> EncoderLayer:
        def get(path: Path) -> Any:
            return get_submodule(layer, path)

        def get_rate(path: Path | None) -> float:
            return 0.0 if path is None else get_dropout_rate(get(path))

        attention = get(paths.attention)
        if getattr(attention, "is_causal", False):
            raise UnsupportedError("an attention module's is_causal is True")
        # transformers 4 has `dropout_prob`, and no `scaling` or `is_causal`.
        dropout = getattr(attention, "dropout_prob", get(paths.attention_dropout).p)
        activation = get_activation_name(get(paths.activation))
        return EncoderLayer(
            module=layer,
            qkv=self.plan_projection(index, "qkv", *map(get, paths.qkv)),
            head_width=attention.attention_head_size,
            attention=AttentionSettings(
                scale=getattr(attention, "scaling", None),
                dropout=dropout if attention.training else 0.0,
                causal=False,
            ),
            attention_output=self.plan_projection(index, "output", get(paths.attention_output)),
            attention_output_dropout=get_rate(paths.attention_output_dropout),
            attention_norm=read_norm(get(paths.attention_norm)),
            up=self.plan_projection(index, "up", get(paths.up), activation=activation),
            down=self.plan_projection(index, "down", get(paths.down)),
            down_dropout=get_rate(paths.down_dropout),
            output_norm=read_norm(get(paths.output_norm)),
        )

    def _plan_layout(self, arguments: dict[str, Any], shape: tuple[int, int]) -> TokenLayout:
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        if mask is None and positions is not None and (positions.diff() != 1).any():
            raise UnsupportedError("position_ids may describe several sequences in a row")
        key_mask = self.read_key_mask(mask, shape)
        if key_mask is None:
            return TokenLayout(shape, None)
        required = np.zeros(shape, bool)
        required[:, 0] = True  # poolers and classifiers read it
        return self.build_layout(shape, key_mask, required)

    def _has_standard_pooler(self) -> bool:
        """Whether the model has no pooler, or the one that reads only the first position."""
        pooler = getattr(self.module, "pooler", None)
        pooler_type = self.get_reference().submodule_types.get("pooler")
        return pooler is None or is_unmodified(pooler, pooler_type)

    def _run(
        self, arguments: dict[str, Any], layers: list[EncoderLayer], layout: TokenLayout
    ) -> Any:
        model = self.module
        inputs = {name: arguments[name] for name in _EMBEDDING_ARGUMENTS if name in arguments}
        embeddings = model.embeddings(**{"input_ids": None, **inputs})
        x = to_float32(layout.pack(embeddings))
        may_skip = layers and self._has_standard_pooler()
        output_layout, rows = layout.select(
            self.find_read_positions(layout.shape) if may_skip else None
        )
        with compute_in_float32(self.options.precision) as precision:
            for layer in layers:
                function = partial(
                    apply_layer, layer, layout, rows if layer is layers[-1] else None
                )
                if is_checkpointed(layer.module):
                    x = run_checkpointed(layer.module, precision, function, x)
                else:
                    x = function(x)
        fields = {"last_hidden_state": self.unpack_output(output_layout, x, embeddings.dtype)}
        if getattr(model, "pooler", None) is not None:
            fields["pooler_output"] = model.pooler(fields["last_hidden_state"])
        output = self.get_reference().output_type(**fields)
        return output if self.returns_dict(arguments) else output.to_tuple()
