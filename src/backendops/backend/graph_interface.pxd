# The functions of graph_interface.py that compiled code can call through C.

from .host_data cimport is_on_host
from .operands cimport as_float_operands, as_matrix, broadcast_to
