"""An encoder's sequence classifier, which reads only the first position of each row."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from .architectures import EncoderArchitecture, find_architecture, get_forward_class
from .encoder import EncoderPatch
from .heads import HeadPatch
from .module_checks import is_unmodified, require_library_forward
from .patch import Options
from .required_positions import use_read_positions
from .verification import build_tiny_batch, build_tiny_model, require_close


class ClassifierPatch(HeadPatch):
    """Runs the original forward, while the base model's last layer skips the other positions."""

    def verify(self) -> None:
        model = build_tiny_model(get_forward_class(self.module), self.module.config).eval()
        ids, _ = build_tiny_batch()
        expected = model(ids).logits
        EncoderPatch(model.base_model, Options()).install()
        require_close(type(self)(model, Options())._run(ids).logits, expected)

    def plan(self, *args: Any, **kwargs: Any) -> Callable[[], Any] | None:
        model = self.module
        forward_class = get_forward_class(model)
        require_library_forward(forward_class)
        architecture = find_architecture(model, "ForSequenceClassification")
        assert isinstance(architecture, EncoderArchitecture)
        # Where the architecture has this class, its instance receives every position.
        head_name = f"{architecture.prefix}ClassificationHead"
        head_type = getattr(sys.modules[forward_class.__module__], head_name, None)
        if head_type is not None and not is_unmodified(model.classifier, head_type):
            return None
        self.get_verification()
        return partial(self._run, *args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        with use_read_positions(self.module.base_model, "first"):
            return self.call_original(*args, **kwargs)
