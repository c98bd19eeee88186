"""Train an ExecuTorch program on the arrays in a .npz file."""

import argparse
import math
import os
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from .._algorithms import SGD, AdamW
from .._errors import AccessFailed, InvalidArgument, InvalidExternalData
from .._files import expand, reading
from .._optimizer import Optimizer
from .._schedules import ConstantSchedule, CosineSchedule, LinearSchedule
from .._session import Session
from .._settings import CODECS, at_least
from .._tensors import Array

_SCHEDULES = {"constant": ConstantSchedule, "linear": LinearSchedule, "cosine": CosineSchedule}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.pte", help="from firmstep.executorch.export")
    add("data", metavar="DATA.npz", help="an array for each input, with a row for each example")
    add("--inputs", nargs="+", metavar="NAME", help="the arrays to use (default: all, in order)")
    add("--weights", metavar="FILE.ptd", help="the model's weights, if they are kept apart")
    add("--output", metavar="FILE", help="default: NAME.trained.pte or .ptd, beside the weights")
    add("--checkpoint", metavar="FILE", help="saved as training goes, and resumed if it exists")
    add("--checkpoint-every", type=int, metavar="STEPS", help="default: every 30 seconds")
    add("--budget", help="a cap on the optimizer's memory, such as 64KiB")
    add("--state-dtype", choices=CODECS, default="float32")
    add("--epochs", type=int, default=1, help="in all, with those of earlier runs (default: 1)")
    add("--optimizer", choices=["adamw", "sgd"], default="adamw")
    add("--lr", type=float, default=1e-3, help="default: 0.001")
    add("--weight-decay", type=float, help="default: 0.01 for adamw, 0 for sgd")
    add("--momentum", type=float, help="for sgd (default: 0)")
    add("--schedule", choices=_SCHEDULES, default="constant")
    add("--warmup-steps", type=int, default=0, metavar="STEPS")
    add("--max-grad-norm", type=float, metavar="NORM")
    add("--accumulate", type=int, default=1, metavar="BATCHES", help="batches to a step")
    add("--seed", type=int, default=0, help="of the shuffle")


def _read_arrays(path: str, names: list[str] | None) -> dict[str, Array]:
    with reading(path) as file:
        try:
            archive = np.lib.npyio.NpzFile(file)
            names = names or archive.files
            missing = [name for name in names if name not in archive.files]
            arrays = {name: archive[name] for name in names if name not in missing}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as cause:
            raise InvalidExternalData(f"{path} is not a .npz of numeric arrays: {cause}") from None
    if missing:
        raise InvalidArgument(f"{path} has no {missing[0]!r}, only {', '.join(archive.files)}")
    return arrays


def _output_path(args: argparse.Namespace) -> Path:
    """Checked before training, so that no run is wasted and no other file is lost."""
    source, suffix = (args.weights, ".ptd") if args.weights else (args.model, ".pte")
    output = Path(expand(args.output or Path(source).with_suffix(f".trained{suffix}")))
    if output.suffix != suffix or output.is_dir():
        raise InvalidArgument(f"--output must be a {suffix} file, not {output}")
    if args.checkpoint and output.resolve() == Path(expand(args.checkpoint)).resolve():
        raise InvalidArgument("--output and --checkpoint must be different files")
    if not os.access(output.parent, os.W_OK):
        raise AccessFailed(f"cannot write {output}: its folder is missing or read-only")
    return output


def _optimizer(args: argparse.Namespace, parameters: Any, batches: int) -> Optimizer:
    if args.momentum is not None and args.optimizer != "sgd":
        raise InvalidArgument("--momentum needs --optimizer sgd")
    names = "lr", "weight_decay", "momentum", "budget", "state_dtype", "max_grad_norm"
    settings = {name: value for name in names if (value := getattr(args, name)) is not None}
    steps_an_epoch = math.ceil(batches / at_least(1, "--accumulate", args.accumulate))
    total = at_least(1, "--epochs", args.epochs) * max(steps_an_epoch, 1)
    schedule = _SCHEDULES[args.schedule](
        warmup_steps=args.warmup_steps, total_steps=0 if args.schedule == "constant" else total
    )
    return (SGD if args.optimizer == "sgd" else AdamW)(parameters, schedule=schedule, **settings)


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    arrays = _read_arrays(args.data, args.inputs)
    data = [arrays[name] for name in args.inputs or arrays]  # one may serve twice

    from ..executorch import Module  # takes a second, and is an optional extra

    module = Module(args.model, args.weights)
    output = _output_path(args)
    if len(data) != len(module.input_shapes):
        raise InvalidArgument(
            f"{args.model} takes {len(module.input_shapes)} inputs, but {args.data} gives "
            f"{', '.join(arrays) or 'none'}; choose with --inputs"
        )
    if not module.batch_size:
        raise InvalidArgument(f"the inputs of {args.model} do not start with one batch size")
    batches = len(np.atleast_1d(data[0])) // module.batch_size
    optimizer = _optimizer(args, module.parameters, batches)
    session = Session(module, optimizer, accumulate=args.accumulate)
    print(session.footprint, file=sys.stderr)
    losses = session.fit(
        *data,
        epochs=args.epochs,
        seed=args.seed,
        checkpoint=args.checkpoint,
        checkpoint_every=args.checkpoint_every,
        progress=not args.json,
    )
    module.save(output)
    result = {
        "output": str(output),
        "steps": optimizer.step_count,
        "losses": [loss if math.isfinite(loss) else None for loss in losses],
        "bytes": {**session.footprint._asdict(), "total": session.footprint.total},
    }
    lines = [f"epoch {number}: loss {loss:.4g}" for number, loss in enumerate(losses, 1)]
    return result, "\n".join([*lines, f"wrote {output} after {optimizer.step_count:,} steps"])
