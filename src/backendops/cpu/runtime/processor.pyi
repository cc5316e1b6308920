has_avx2: bool
has_avx512: bool
dot_products: dict[str, bool]

def request_amx_permission() -> bool: ...
