"""The two kinds of model that `train` takes, behind one set of members."""

import argparse
import contextlib
import io
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from .._base.errors import Error, InvalidArgument
from .._base.files import expand, reading
from .._formats import kinds
from .._formats.checkpoint.model import Checkpoint
from .._formats.npz import read_inputs
from .._formats.schema import KEY, Schema
from .._optimizer.algorithms import OPTIMIZERS
from .._session.session import Session
from ..lowlevel import lib
from ._examples import TABLE_OPTIONS, Examples, read_examples
from ._options import given, refuse_options
from ._output import escaped, remark
from ._programs import SIZING, kind_of_model, open_program, refuse_compiling, schema_of


class Compiled:
    """A .fprog file, or an ONNX model that is compiled on the way."""

    def __init__(self, args: argparse.Namespace, checkpoint: Checkpoint | None) -> None:
        refuse_options(args, ["weights"], "applies to an ExecuTorch program")
        self._args, self.source = args, Path(expand(args.model))
        self._program = open_program(args)
        self._is_onnx = kind_of_model(args.model) == kinds.ONNX
        self.outputs = [kinds.ONNX] * self._is_onnx + [kinds.PROGRAM]
        image, schema = self._program.image, self._program.schema
        self.settings = dict(image.notes["settings"])
        self.batch_size = image.header.most_rows if args.batch_size is None else args.batch_size
        self.fewest_rows = image.header.routines[lib.FSTEP_TRAINING].fewest_rows
        self.model_id = f"{zlib.crc32(image.section('state').data):08x}"
        if checkpoint and args.new_data:
            # The weights will be the checkpoint's, so its columns and classes hold. The model may
            # be the one that its run started from, or the one that its run wrote.
            saved = Schema.parse(checkpoint.properties.get(KEY), args.checkpoint)
            if saved.origin and saved.origin in (schema.origin, self.model_id):
                schema, self.model_id = saved, saved.origin
        self._schema = schema.overridden(args)._replace(
            origin=self.model_id, loss=image.notes.get("loss")
        )

    def read(self, path: str) -> Examples:
        """The first data settles the columns and classes for any other."""
        examples = read_examples(path, self._args, self._program.image, self._schema)
        self._schema = examples.schema
        return examples

    def session(self, settings: dict[str, Any]) -> Session:
        text = self._program.image.notes[KEY] = self._schema.text()
        session = self._program.session(**settings)
        session.optimizer.properties[KEY] = text
        is_as_planned = self._is_onnx or not given(self._args, *SIZING)
        remark(str(self._program.plan if is_as_planned else session.footprint))
        return session

    def wrote(self, output: Path) -> bool:
        """Whether training this model wrote that file."""
        with contextlib.suppress(Error):
            return schema_of(str(output)).origin == self.model_id
        return False


class Exported:
    """An ExecuTorch program."""

    def __init__(self, args: argparse.Namespace) -> None:
        refuse_compiling(args)
        refuse_options(args, [*TABLE_OPTIONS, "classes"], "does not apply to a .pte file")
        self._args, self._module = args, _load_module(args)
        apart = self._module.weights_suffix == ".ptd"
        self.source = Path(expand(args.weights if apart else args.model))
        self.outputs = [kinds.PTD if apart else kinds.PTE]
        self.settings: dict[str, Any] = {"optimizer": "adamw"}
        self.batch_size = self._module.batch_size if args.batch_size is None else args.batch_size
        self.fewest_rows = self._module.batch_size

    @property
    def model_id(self) -> str:
        """A checksum, so that another export with the same shapes cannot resume its checkpoint."""
        checksum = 0
        for path in filter(None, (self._args.model, self._args.weights)):
            with reading(path) as file:
                while block := file.read(1 << 20):
                    checksum = zlib.crc32(block, checksum)
        return f"{checksum:08x}"

    def read(self, path: str) -> Examples:
        names, arrays = read_inputs(path, self._args.inputs, self._module.input_shapes)
        summary = escaped(f"inputs: {', '.join(names)}")
        return Examples(arrays, np.arange(len(arrays[0])), Schema(), summary)

    def session(self, settings: dict[str, Any]) -> Session:
        settings = self.settings | settings
        kind: Any = OPTIMIZERS[settings.pop("optimizer")]
        accumulate = settings.pop("accumulate", 1)
        optimizer = kind(self._module.parameters, **settings)
        session = Session(self._module, optimizer, accumulate=accumulate)
        remark(str(session.footprint))
        return session

    def wrote(self, output: Path) -> bool:
        """Whether training this model may have written that file, whose size it never changes."""
        return os.path.getsize(output) == os.path.getsize(self.source)


def _load_module(args: argparse.Namespace) -> Any:
    from ..executorch import Module  # takes a second, and is an optional extra

    log = io.StringIO()
    try:
        with contextlib.redirect_stderr(log):
            module = Module(args.model, args.weights)
    finally:  # ExecuTorch logs the names that it cannot find, just as the file has them
        for line in log.getvalue().splitlines():
            remark(line)
    if not module.batch_size:
        raise InvalidArgument(f"the inputs of {args.model} do not start with one batch size")
    return module
