from typing import Any

# cffi makes these at import; runtime/include/firmstep.h is their reference.
ffi: Any
lib: Any
