"""Saves and loads a running optimizer."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import InvalidArgument, InvalidExternalData, MemoryAllocationFailed, text
from .._base.files import FilePath, reading
from .._base.tensors import Array, dtype_name
from .._base.torch_memory import is_torch, mark_written
from .._formats.checkpoint.extras import Contents, frozen_arrays, property_arrays, property_value
from .._formats.checkpoint.media import (
    THE_FILE,
    Medium,
    Save,
    allocate,
    call,
    refusal,
    save_to_array,
    save_to_file,
)
from .._formats.checkpoint.model import Checkpoint, GroupRecord, Property, check_checkpoint
from .._formats.checkpoint.overlap import Occupied
from .._formats.checkpoint.reading import Reader, from_array, load_checkpoint
from .._formats.checkpoint.records import Records
from ..lowlevel import ffi, lib
from .handle import Handle


def frozen_to_keep(frozen: Mapping[str, Any]) -> dict[str, Any]:
    """Checked arrays. A torch tensor is kept as it is, since torch may move it under a view."""
    checked = zip(frozen_arrays(frozen).items(), frozen.values(), strict=True)
    return {name: given if is_torch(given) else array for (name, array), given in checked}


class Live(NamedTuple):
    """All of an optimizer that a checkpoint holds. A load changes the two dicts in place."""

    handle: Handle
    frozen: dict[str, Any]
    properties: dict[str, Property]

    def save(
        self,
        path: FilePath,
        frozen: Mapping[str, Any],
        properties: Mapping[str, Property],
        weights_only: bool,
    ) -> None:
        whole = Live(self.handle, {**self.frozen, **frozen}, {**self.properties, **properties})
        save_to_file(whole._saver(weights_only), path)

    def checkpoint(self) -> Checkpoint:
        with self.handle.lock:
            return from_array(save_to_array(self._saver(weights_only=False)), THE_FILE)

    def _saver(self, weights_only: bool) -> Save:
        frozen, properties = frozen_arrays(self.frozen), property_arrays(self.properties)
        contents = Contents(frozen, properties, weights_only)

        def save(medium: Any, size: Any) -> None:
            with self.handle.lock:
                self.handle.follow_torch()
                call(lib.fstep_save, self.handle.cdata, contents.cdata, medium, size)

        return save

    def load(self, path: FilePath, weights_only: bool, convert_state: bool) -> None:
        from .._formats import safetensors
        from .._formats.source import Source  # imported late, to keep `import firmstep` quick

        state_dtype = self.handle.state_dtype
        with reading(path) as file, self.handle.lock:
            self.handle.follow_torch()
            origin: Reader | Records
            if weights_only and safetensors.is_plain(Source(file)):
                weights = safetensors.weights_for(file.name, self.handle.params, self.frozen)
                origin = Records(weights, file.name)
            else:
                origin = Reader(Medium.of_file(file))
                if convert_state and not weights_only and origin.state_dtype != state_dtype:
                    origin = Records(load_checkpoint(path).with_state_dtype(state_dtype), file.name)
            _load(self, origin, weights_only)

    def restore(self, source: Checkpoint, weights_only: bool, convert_state: bool) -> None:
        check_checkpoint(source)
        handle = self.handle
        with handle.lock:
            handle.follow_torch()
            if source.nominal:
                params = {k: handle.params.get(k, empty) for k, empty in source.params.items()}
                source = replace(source, params=params, frozen=dict(self.frozen), nominal=False)
            if weights_only:
                source = replace(source, groups=[])
            elif not source.groups:
                initial_lr = lib.fstep_get_hyper(handle.groups()[0]).lr
                source = replace(source, groups=[GroupRecord(initial_lr=initial_lr)])
            if convert_state:
                source = source.with_state_dtype(handle.state_dtype)
            written = [*handle.params.values(), *frozen_arrays(self.frozen).values()]
            records = Records(source, avoid=Occupied(handle.arena, written))
            try:
                _load(self, records, weights_only)
            except InvalidExternalData as cause:
                raise InvalidArgument(str(cause)) from None


def _load(live: Live, origin: Reader | Records, weights_only: bool) -> None:
    """Needs the optimizer's lock."""
    given, adopted, properties = _destinations(live, origin, weights_only)
    contents = Contents(given | adopted, properties, weights_only)
    error = ffi.new("fstep_error *")
    function, *source = origin.loader()
    arguments = live.handle.cdata, contents.cdata, *source, error
    status: list[int] = []

    def finish() -> None:
        if status == [lib.FSTEP_OK]:
            live.handle.loads += 1
            live.handle.mark_written(live.handle.watched)
            mark_written(live.frozen.values())
            live.frozen.update(adopted)
            if not weights_only:
                live.properties.clear()
                live.properties.update({k: property_value(v) for k, v in properties.items()})
            live.handle.touch_deferred_state()

    # Ctrl-C is raised as the C call returns, and would lose a status that was assigned in Python.
    # `extend` stores it first, so the Python side of a load that has succeeded is always finished.
    try:
        status.extend(itertools.starmap(function, [arguments]))
        finish()
    except BaseException:
        finish()
        raise
    if status != [lib.FSTEP_OK]:
        raise _explain(live, origin, error)


def _destinations(
    live: Live, origin: Reader | Records, weights_only: bool
) -> tuple[dict[str, Array], dict[str, Array], dict[str, Array]]:
    """The caller's frozen tensors, new ones for the rest of the file's, and room for properties."""
    given = frozen_arrays(live.frozen)
    missing, adopted, properties = set(given), {}, {}
    kinds = lib.FSTEP_FROZEN, lib.FSTEP_PARAMETER if weights_only else lib.FSTEP_PROPERTY
    for kind, name, listed in origin.tensors(kinds):
        if kind == lib.FSTEP_PROPERTY:
            properties[name] = allocate(listed.dtype, listed.shape, origin.name)
        elif name in missing:
            missing.remove(name)
            if isinstance(live.frozen.get(name), np.generic):  # `given` has a copy of a scalar
                adopted[name] = given[name]
            elif not given[name].flags.writeable:
                if not _same(given.pop(name), origin.values_of(listed)):
                    raise InvalidArgument(
                        f"frozen tensor {name!r} is read-only, and differs in {origin.name}"
                    )
                if kind == lib.FSTEP_PARAMETER:  # the core must load it somewhere
                    given[name] = allocate(listed.dtype, listed.shape, origin.name)
        elif kind == lib.FSTEP_FROZEN and name not in live.handle.params:
            adopted[name] = allocate(listed.dtype, listed.shape, origin.name)
    if missing:
        raise InvalidExternalData(f"{origin.name} has no frozen tensor {min(missing)!r}")
    return given, adopted, properties


def _same(a: Array, b: Array) -> bool:
    """Bit for bit, so that NaN equals itself."""
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def _explain(live: Live, origin: Reader | Records, error: Any) -> Exception:
    """The core's refusal, with what each side holds or what to do about it."""
    failure, subject = refusal(error, origin.name), text(error.subject)
    handle = live.handle
    if error.reason == lib.FSTEP_NO_STATE_SAVED:
        return InvalidExternalData(f"{failure}; pass weights_only=True to load them")
    if isinstance(failure, MemoryAllocationFailed) and failure.required <= handle.budget:
        return handle.shortage(failure)
    if isinstance(failure, MemoryAllocationFailed) and handle.algorithm == "sgd":
        cause = f"{origin.name} has momentum, which needs room; pass momentum= to SGD, or a budget"
        failure.args = (f"{failure}. {cause}",)
    if error.reason not in (lib.FSTEP_OTHER_SHAPE, lib.FSTEP_OTHER_IN_CHECKPOINT):
        return failure
    saved = origin.outline()
    if error.reason == lib.FSTEP_OTHER_SHAPE:
        sides = saved.params | saved.frozen, handle.params | live.frozen
        there, here = (frozen_arrays(tensors)[subject] for tensors in sides)
        theirs, ours = dtype_name(there.dtype), dtype_name(here.dtype)
        detail = f"{theirs} {there.shape}, not {ours} {here.shape}"
        if theirs.endswith("float16") and ours == "float32":
            detail += "; `firmstep convert --float32` widens it"
    else:
        detail = {
            "the algorithm": f"{saved.algorithm}, not {handle.algorithm}",
            "the number of groups": f"{len(saved.groups)}, not {len(handle.groups())}",
            "state_dtype": f"{saved.state_dtype}, not {handle.state_dtype}; "
            "pass convert_state=True",
        }.get(subject, "match it, or pass weights_only=True")
    return InvalidExternalData(f"{failure}: {detail}")
