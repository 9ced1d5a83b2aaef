"""The parts of psycopg2 and its libpq that have no Python interface."""

import ctypes
import functools
from typing import Any, Final

import psycopg2
from psycopg2 import extensions

_TP_MEMBERS: Final = 72  # Py_tp_members, in CPython's stable ABI
_POINTER: Final = ctypes.c_void_p


class _MemberDef(ctypes.Structure):
    """CPython's PyMemberDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_definitions: Final[list[_MemberDef]] = []  # a descriptor does not own its definition


def _build_setter(owner: type, name: str) -> Any:
    """Return a setter for a read-only member of an extension type. The type is not changed."""
    get_slot = ctypes.PYFUNCTYPE(ctypes.POINTER(_MemberDef), ctypes.py_object, ctypes.c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    create_descriptor = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, _POINTER)(
        ("PyDescr_NewMember", ctypes.pythonapi)
    )
    for member in get_slot(owner, _TP_MEMBERS):
        if member.name is None:
            break
        if member.name == name.encode():
            _definitions.append(definition := _MemberDef.from_buffer_copy(member))
            definition.flags = 0
            return create_descriptor(owner, ctypes.addressof(definition)).__set__
    raise ImportError(f"this psycopg2 has no member {owner.__name__}.{name}")


# psycopg2 sends BEGIN, COMMIT and ROLLBACK according to `status` alone.
set_connection_status: Final = _build_setter(extensions.connection, "status")
set_connection_closed: Final = _build_setter(extensions.connection, "closed")
set_cursor_query: Final = _build_setter(extensions.cursor, "query")


@functools.cache
def load_libpq() -> Any:
    """Return the libpq that psycopg2 links, for calls that do not block, or None."""
    library = ctypes.PyDLL(psycopg2._psycopg.__file__)
    if not hasattr(library, "PQsendQuery"):  # Windows does not search a library's dependencies
        return None
    library.PQsendQuery.argtypes = _POINTER, ctypes.c_char_p
    for name in ("PQconsumeInput", "PQisBusy", "PQgetResult", "PQresultStatus", "PQclear"):
        getattr(library, name).argtypes = (_POINTER,)
    library.PQgetResult.restype = _POINTER
    return library
