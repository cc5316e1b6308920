"""A rounded product, compiled for one dot product instruction."""
