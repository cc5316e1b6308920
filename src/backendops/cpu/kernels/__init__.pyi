from types import ModuleType

from . import adam as adam
from . import attention as attention
from . import kv_cache as kv_cache
from . import loss as loss
from . import lstm as lstm
from . import matmul as matmul
from . import softmax as softmax
from . import views as views

FAMILIES: tuple[str, ...]

def load(isa: str) -> ModuleType: ...
