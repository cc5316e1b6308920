"""Detects changes to thousands of dicts and lists. It is compiled, so that it loads no item."""

from cpython.dict cimport PyDict_Next, PyDict_Size
from cpython.list cimport PyList_GET_ITEM
from cpython.ref cimport PyObject

from operator import is_


cdef class ContainerSnapshot:
    """The length of each dict and list, and the identity of each of its values."""

    cdef list empty_dicts, dicts, lists  # the last two hold `(container, values)`

    def __init__(self, containers):
        dicts = [x for x in containers if isinstance(x, dict)]
        self.empty_dicts = [x for x in dicts if not x]
        self.dicts = [(x, [*dict.values(x)]) for x in dicts if x]
        self.lists = [(x, [*x]) for x in containers if isinstance(x, list)]

    def is_current(self):
        for container in self.empty_dicts:
            if PyDict_Size(container):
                return False
        for container, values in self.dicts:
            if not has_values(container, values):
                return False
        for container, values in self.lists:
            if len(container) != len(values) or not all(map(is_, container, values)):
                return False
        return True


cdef bint has_values(container, list expected) except -1:
    cdef Py_ssize_t position = 0, index = 0
    cdef PyObject* value
    if PyDict_Size(container) != len(expected):
        return False
    while PyDict_Next(container, &position, NULL, &value):
        if value != PyList_GET_ITEM(expected, index):
            return False
        index += 1
    return True
