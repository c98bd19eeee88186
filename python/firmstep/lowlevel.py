"""The C API as it is. Calls return raw status codes; firmstep.h documents them.

>>> from firmstep.lowlevel import ffi, lib
>>> hex(lib.fstep_step(ffi.NULL, ffi.NULL, 0, ffi.NULL, ffi.NULL))
'0x12'
"""

from ._ffi import ffi, lib

__all__ = ["ffi", "lib"]
