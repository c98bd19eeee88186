"""ONNX Runtime's checkpoint: one FlatBuffer. Each class lists a table's fields in slot order."""

from enum import IntEnum

import numpy as np

IDENTIFIER = b"ODTC"
VERSION = 2
DATA_SUFFIX = ".data"
GROUP = "group0"
"""The only group that ONNX Runtime's optimizer reads."""

#: By ONNX's numbers for them.
DTYPES = {
    number: np.dtype(name)
    for number, name in {
        1: "float32",
        2: "uint8",
        3: "int8",
        4: "uint16",
        5: "int16",
        6: "int32",
        7: "int64",
        9: "bool",
        10: "float16",
        11: "float64",
        12: "uint32",
        13: "uint64",
    }.items()
}

#: The stored names of each algorithm's moments, and ours. SGD's is allocated but never used.
MOMENTS: dict[str, dict[str, str | None]] = {
    "adamw": {"momentum0": "exp_avg", "momentum1": "exp_avg_sq"},
    "sgd": {"momentum0": None},
}


class Root(IntEnum):
    VERSION, MODULE, GROUPS, PROPERTIES = range(4)


class ModuleState(IntEnum):
    TRAINABLE, FROZEN, NOMINAL, EXTERNAL = range(4)


class Tensor(IntEnum):
    NAME, DOC, DIMS, DATA_TYPE, RAW_DATA, STRING_DATA, EXTERNAL_OFFSET = range(7)


class Group(IntEnum):
    NAME, STEP, INITIAL_LR, STATES = range(4)


class State(IntEnum):
    NAME, MOMENTS = range(2)


class Properties(IntEnum):
    INTS, FLOATS, STRINGS = range(3)


class Entry(IntEnum):
    NAME, VALUE = range(2)
