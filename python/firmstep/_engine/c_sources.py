"""The three files of a C folder that depend on the model.

No name from the model is written as C. Names are only among the bytes of the program.
"""

import math
from typing import Any

from .._optimizer.plan import c_terms
from ..lowlevel import ffi, lib
from .checkpoint_size import checkpoint_bytes
from .image import Image, TensorInfo
from .plan import floats_to_accumulate
from .session import ProgramSession

_NOTICE = "/* Written by firmstep, which replaces this file whenever it writes the folder again. */"

_HEADER = """\
{notice}
#ifndef FIRMSTEP_MODEL_H
#define FIRMSTEP_MODEL_H

#include "firmstep_engine.h"

#ifdef __cplusplus
extern "C" {{
#endif

#define FIRMSTEP_MODEL_PROGRAM_BYTES {program_bytes}
extern const unsigned char firmstep_model_program[FIRMSTEP_MODEL_PROGRAM_BYTES];

/* The optimizer that the folder was written for. You may change what does not decide its size. */
fstep_config firmstep_model_config(void);
fstep_hyper firmstep_model_hyper(void);

/* For fstep_create_trainer and fstep_create_predictor. Both are exact on any target. */
#define FIRMSTEP_MODEL_ARENA_BYTES \\
    ({arena})
#define FIRMSTEP_MODEL_PREDICTOR_BYTES {predictor}

/* Without properties. Each half of a store holds one, and then a page or 16 bytes as a seal. */
#define FIRMSTEP_MODEL_CHECKPOINT_BYTES {checkpoint_bytes}

#define FIRMSTEP_MODEL_MOST_ROWS {most_rows}
#define FIRMSTEP_MODEL_FEWEST_ROWS {fewest_rows} /* to train on */
#define FIRMSTEP_MODEL_ACCUMULATE {accumulate} /* above 1, there is room for fstep_accumulate */
#define FIRMSTEP_MODEL_INPUTS {input_count}

{tensors}

#ifdef __cplusplus
}}
#endif

#endif
"""

_SOURCE = """\
{notice}
#include "firmstep_model.h"

fstep_config firmstep_model_config(void) {{
    return (fstep_config){{
        .algorithm = fstep_{algorithm}(),
        .state = fstep_{state}_state(),
        .max_grad_norm = {max_grad_norm},
    }};
}}

fstep_hyper firmstep_model_hyper(void) {{
    return (fstep_hyper){{
{hyper}
    }};
}}

_Alignas(FSTEP_LINE) const unsigned char firmstep_model_program[FIRMSTEP_MODEL_PROGRAM_BYTES] = {{
{program}
}};
"""

_C_TYPES = {"float32": "float", "bool": "bool"}  # the others are named as in stdint.h
_BYTES_A_LINE = 24


def without_notes(image: Image) -> bytes:
    """The program, less the JSON that only tools read."""
    return b"".join(image.parts(image.section("state"), b""))


def linked_header(image: Image) -> str:
    needs = lib.fstep_get_needs(image.header)
    lines = [
        f"#define FSTEP_LINKED_{kind.upper()} {getattr(needs, kind):#x}u\n"
        for kind in ("kernels", "functions", "dtypes", "regions", "slots")
    ]
    return (
        f"{_NOTICE}\n/* What the model uses, as the fields of an fstep_needs. */\n{''.join(lines)}"
    )


def model_header(session: ProgramSession, image: Image, program_bytes: int) -> str:
    header, inputs = image.header, image.with_role("input")
    tensors = {f"INPUT_{number}": tensor for number, tensor in enumerate(inputs)}
    if header.routines[lib.FSTEP_PREDICTION].code.size:
        (tensors["OUTPUT"],) = image.with_role("output")
    return _HEADER.format(
        notice=_NOTICE,
        program_bytes=program_bytes,
        arena=" + \\\n     ".join(_arena_terms(session, image)),
        predictor=_engine_bytes(image, header.routines[lib.FSTEP_PREDICTION].work_size),
        checkpoint_bytes=checkpoint_bytes(image, _sizing(session)),
        most_rows=header.most_rows,
        fewest_rows=header.routines[lib.FSTEP_TRAINING].fewest_rows,
        accumulate=session.accumulate,
        input_count=len(inputs),
        tensors="\n\n".join(_declaration(name, tensor) for name, tensor in tensors.items()),
    )


def _declaration(name: str, tensor: TensorInfo) -> str:
    """An array type for one row, so that the compiler checks what firmware puts in a batch."""
    sizes = tensor.sizes[1:] if tensor.per_row and tensor.sizes[0] == 1 else tensor.sizes
    element = _C_TYPES.get(tensor.dtype.name, f"{tensor.dtype.name}_t")
    dimensions = "".join(f"[{size}]" for size in sizes)
    what = "one row" if tensor.per_row else "all of it, whatever the rows"
    return (
        f"typedef {element} firmstep_model_{name.lower()}{dimensions}; /* {what} */\n"
        f"#define FIRMSTEP_MODEL_{name}_ELEMENTS {math.prod(sizes)}"
    )


def _engine_bytes(image: Image, work_floats: int) -> str:
    state = image.state_tensors
    axes = sum(len(tensor.sizes) for tensor in state)
    return f"FSTEP_ENGINE_BYTES({image.header.state.size}, {work_floats}, {len(state)}, {axes})"


def _hyper(session: ProgramSession) -> Any:
    return lib.fstep_get_hyper(session.optimizer.handle.groups()[0])


def _arena_terms(session: ProgramSession, image: Image) -> list[str]:
    optimizer = session.optimizer
    shapes = {tensor.name: tensor.sizes for tensor in image.with_role("weight")}
    moments = lib.fstep_moment_count(optimizer.handle.config.algorithm, _hyper(session))
    terms = [_engine_bytes(image, image.work_size)]
    terms += c_terms(shapes, 1, moments, optimizer.state_dtype)
    if session.accumulate > 1:
        terms.append(f"FSTEP_ROUND_UP(4ULL * {floats_to_accumulate(image)}, FSTEP_LINE)")
    return terms


def _sizing(session: ProgramSession) -> dict[str, Any]:
    optimizer, hyper = session.optimizer, _hyper(session)
    return {
        "optimizer": optimizer.algorithm,
        "state_dtype": optimizer.state_dtype,
        "amsgrad": hyper.amsgrad,
        "momentum": hyper.momentum,
    }


def model_source(session: ProgramSession, program: bytes) -> str:
    hyper = _hyper(session)
    rows = (program[at : at + _BYTES_A_LINE] for at in range(0, len(program), _BYTES_A_LINE))
    return _SOURCE.format(
        notice=_NOTICE,
        algorithm=session.optimizer.algorithm,
        state=session.optimizer.state_dtype,
        max_grad_norm=_literal(session.optimizer.handle.config.max_grad_norm),
        hyper="\n".join(f"        {field}," for field in _fields(hyper[0])),
        program="\n".join(f"    {','.join(map(str, row))}," for row in rows),
    )


def _fields(struct: Any) -> list[str]:
    return [f".{name} = {_literal(getattr(struct, name))}" for name, _ in ffi.typeof(struct).fields]


def _literal(value: Any) -> str:
    """Python prints a float with the fewest digits that read back as the same double."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else "__builtin_inf()"
    return f"{value}u" if isinstance(value, int) else f"{{{', '.join(_fields(value))}}}"
