"""Train an ExecuTorch program on the arrays in a .npz file."""

import argparse
import contextlib
import io
import math
import os
import sys
import zlib
from pathlib import Path
from typing import Any

from .._base.arguments import at_least
from .._base.errors import AccessFailed, InvalidArgument, NonFiniteGradient
from .._base.files import as_private_as, expand, reading
from .._formats.checkpoint.reading import outline_checkpoint
from .._formats.kinds import PTD, PTE, check_replaceable
from .._formats.npz import read_inputs
from .._optimizer.algorithms import SGD, Adam, AdamW
from .._optimizer.optimizer import Optimizer
from .._schedules import ConstantSchedule, CosineSchedule, LinearSchedule
from .._session.session import Session
from .._settings import CODECS
from ._output import escaped, refuse_to_replace

_OPTIMIZERS: dict[str, type[Adam | AdamW | SGD]] = {"adam": Adam, "adamw": AdamW, "sgd": SGD}
_SCHEDULES = {"constant": ConstantSchedule, "linear": LinearSchedule, "cosine": CosineSchedule}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.pte", help="from firmstep.executorch.export")
    add("data", metavar="DATA.npz", help="an array for each input, with a row for each example")
    add("--inputs", nargs="+", metavar="NAME", help="the arrays to use (default: all)")
    add("--weights", metavar="FILE.ptd", help="the model's weights, if they are kept apart")
    add("--output", metavar="FILE", help="default: NAME.trained.pte or .ptd, beside the weights")
    add("--force", action="store_true", help="replace the output if it exists")
    add("--checkpoint", metavar="FILE", help="saved as training goes, and resumed if it exists")
    add("--checkpoint-every", type=int, metavar="STEPS", help="default: every 30 seconds")
    add("--budget", help="a cap on the optimizer's memory, such as 64KiB")
    add("--state-dtype", choices=CODECS, default="float32")
    add("--epochs", type=int, default=1, help="in all, with those of earlier runs (default: 1)")
    add("--optimizer", type=str.lower, choices=_OPTIMIZERS, default="adamw")
    add("--lr", type=float, default=1e-3, help="default: 0.001")
    add("--weight-decay", type=float, help="default: 0.01 for adamw, 0 for the others")
    add("--momentum", type=float, help="for sgd (default: 0)")
    add("--schedule", choices=_SCHEDULES, default="constant")
    add("--warmup-steps", type=int, default=0, metavar="STEPS")
    add("--max-grad-norm", type=float, metavar="NORM")
    add("--nonfinite", choices=["raise", "skip"], default="raise", help="at a NaN or infinity")
    add("--accumulate", type=int, default=1, metavar="BATCHES", help="batches to a step")
    add("--seed", type=int, default=0, help="of the shuffle")


def _output_path(args: argparse.Namespace, suffix: str) -> Path:
    """Checked before training, so that no run is wasted and no other file is lost."""
    source = Path(expand(args.weights if suffix == ".ptd" else args.model))
    output = Path(expand(args.output or source.with_suffix(f".trained{suffix}")))
    if output.suffix != suffix or output.is_dir():
        raise InvalidArgument(f"--output must be a {suffix} file, not {output}")
    if args.checkpoint and output.resolve() == Path(expand(args.checkpoint)).resolve():
        raise InvalidArgument("--output and --checkpoint must be different files")
    if args.checkpoint and output.resolve() == source.resolve():
        raise InvalidArgument(f"--output cannot replace {source}, which --checkpoint resumes with")
    if not os.access(output.parent, os.W_OK):
        raise AccessFailed(f"cannot write {output}: its folder is missing or read-only")
    if output.exists() and not os.access(output, os.W_OK):
        raise AccessFailed(f"cannot write {output}: it is read-only")
    check_replaceable(output, PTD if suffix == ".ptd" else PTE)
    # A run that goes on may replace its own result, which has the size of the file it came from.
    own = output.exists() and output.stat().st_size == source.stat().st_size
    if not (args.force or (own and _saved_steps(args.checkpoint))):
        refuse_to_replace(str(output))
    return output


def _model_id(args: argparse.Namespace) -> str:
    """Another export with the same shapes must not take over this one's checkpoint."""
    checksum = 0
    for path in filter(None, (args.model, args.weights)):
        with reading(path) as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _saved_steps(checkpoint: str | None) -> int:
    if checkpoint is None or not os.path.exists(expand(checkpoint)):
        return 0
    return max((group.step_count for group in outline_checkpoint(checkpoint).groups), default=0)


def _optimizer(args: argparse.Namespace, parameters: Any, batches: int) -> Optimizer:
    if args.momentum is not None and args.optimizer != "sgd":
        raise InvalidArgument("--momentum needs --optimizer sgd")
    names = "lr", "weight_decay", "momentum", "budget", "state_dtype", "max_grad_norm", "nonfinite"
    settings = {name: value for name in names if (value := getattr(args, name)) is not None}
    steps_an_epoch = math.ceil(batches / at_least(1, "--accumulate", args.accumulate))
    total = at_least(1, "--epochs", args.epochs) * max(steps_an_epoch, 1)
    if args.warmup_steps > total and args.schedule != "constant":
        raise InvalidArgument(f"--warmup-steps is more than the whole run's {total:,} steps")
    schedule = _SCHEDULES[args.schedule](
        warmup_steps=args.warmup_steps, total_steps=0 if args.schedule == "constant" else total
    )
    return _OPTIMIZERS[args.optimizer](parameters, schedule=schedule, **settings)


def _load(args: argparse.Namespace) -> Any:
    from ..executorch import Module  # takes a second, and is an optional extra

    log = io.StringIO()
    try:
        with contextlib.redirect_stderr(log):
            return Module(args.model, args.weights)
    finally:  # ExecuTorch logs the names that it cannot find, just as the file has them
        for line in log.getvalue().splitlines():
            print(escaped(line), file=sys.stderr)


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    module = _load(args)
    with as_private_as(*filter(None, (args.model, args.weights))):
        return _train(args, module)


def _train(args: argparse.Namespace, module: Any) -> tuple[dict[str, Any], str]:
    output = _output_path(args, module.weights_suffix)
    if not module.batch_size:
        raise InvalidArgument(f"the inputs of {args.model} do not start with one batch size")
    names, data = read_inputs(args.data, args.inputs, module.input_shapes)
    optimizer = _optimizer(args, module.parameters, len(data[0]) // module.batch_size)
    session = Session(module, optimizer, accumulate=args.accumulate)
    print(f"inputs: {escaped(', '.join(names))}\n{session.footprint}", file=sys.stderr)
    resumed = _saved_steps(args.checkpoint)
    losses = session.fit(
        *data,
        epochs=args.epochs,
        seed=args.seed,
        checkpoint=args.checkpoint,
        checkpoint_every=args.checkpoint_every,
        model_id=None if args.checkpoint is None else _model_id(args),
        progress=not args.json,
    )
    steps, skipped = optimizer.step_count, optimizer.skipped_steps
    if not steps:
        raise NonFiniteGradient(f"every step was skipped, so {output} is not written")
    module.save(output)
    result = {
        "output": str(output),
        "steps": steps,
        "resumed_at": resumed,
        "skipped_steps": skipped,
        "losses": [loss if math.isfinite(loss) else None for loss in losses],
        "bytes": {**session.footprint._asdict(), "total": session.footprint.total},
    }
    lines = [f"epoch {number}: loss {loss:.4g}" for number, loss in enumerate(losses, 1)]
    if resumed == steps:
        lines.append(
            f"trained nothing: {args.checkpoint} is already that far; "
            "raise --epochs, or give another --checkpoint to start afresh"
        )
    elif resumed:
        lines.append(f"resumed from {args.checkpoint} at step {resumed:,}")
    if skipped:
        lines.append(f"skipped {skipped:,} steps whose gradients were not finite")
    return result, "\n".join(map(escaped, [*lines, f"wrote {output} after {steps:,} steps"]))
