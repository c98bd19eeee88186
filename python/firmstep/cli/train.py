"""Train a .fprog, .onnx or .pte model on a table or on arrays."""

import argparse
import math
import os
from pathlib import Path
from typing import Any

from .._base.arguments import at_least
from .._base.errors import InvalidArgument, NonFiniteGradient
from .._base.files import as_private_as, expand
from .._formats import kinds
from .._formats.checkpoint.reading import outline_checkpoint
from .._formats.labels import listed
from .._schedules import ConstantSchedule, CosineSchedule, LinearSchedule, Schedule
from .._session.batches import Subset
from .._session.position import Epoch
from ._examples import add_data_arguments
from ._options import given
from ._output import PICTURES, checked_output, escaped, finite, remark, same_file, show
from ._programs import SIZING, add_model_arguments, add_plan_arguments, kind_of_model, wrong_model
from ._trainees import Compiled, Exported
from ._windows import hold_out

_SCHEDULES = {"constant": ConstantSchedule, "linear": LinearSchedule, "cosine": CosineSchedule}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .fprog, .onnx or .pte file")
    add("--weights", metavar="FILE.ptd", help="a .pte file's weights, if they are kept apart")
    add("--output", metavar="FILE", help="default: NAME.trained.SUFFIX, beside the model")
    add("--plot", metavar="FILE.png", help="draw each epoch's loss and accuracy")
    add("--force", action="store_true", help="replace the output and the plot if they exist")
    add_data_arguments(parser)
    add = parser.add_argument_group("the run").add_argument
    add(
        "--epochs",
        type=int,
        default=1,
        help="the total, including any in the checkpoint (default: 1)",
    )
    add("--validation", metavar="SHARE|FILE", help="a fraction to hold out, such as 0.2, or a file")
    add("--checkpoint", metavar="FILE", help="saved as training goes, and resumed if it exists")
    add("--checkpoint-every", type=int, metavar="STEPS", help="default: every 30 seconds")
    add("--new-data", action="store_true", help="continue from the checkpoint with other data")
    add("--lr", type=float, default=1e-3, help="the learning rate (default: 0.001)")
    add("--weight-decay", type=float, help="default: 0.01 for adamw, 0 for the others")
    add("--schedule", choices=_SCHEDULES, default="constant", help="linear and cosine fall to 0")
    add("--warmup-steps", type=int, default=0, metavar="STEPS", help="in which --lr is reached")
    add("--max-grad-norm", type=float, metavar="NORM", help="clip the gradients to this norm")
    add(
        "--nonfinite",
        choices=["raise", "skip"],
        default="raise",
        help="whether a NaN or infinity stops the run, or skips the step (default: raise)",
    )
    add("--seed", type=int, default=0, help="for shuffling, and for choosing rows to hold out")
    add_model_arguments(parser)
    add_plan_arguments(parser)


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    kind = kind_of_model(args.model)
    if kind not in (kinds.PTE, kinds.ONNX, kinds.PROGRAM):
        raise wrong_model(args.model, "an ExecuTorch .pte, an ONNX model or a firmstep program")
    if args.new_data and not args.checkpoint:
        raise InvalidArgument("--new-data needs the --checkpoint to go on from")
    if args.new_data and args.schedule != "constant":
        raise InvalidArgument("--new-data goes on counting steps, so it needs --schedule constant")
    exists = args.checkpoint is not None and os.path.exists(expand(args.checkpoint))
    checkpoint = outline_checkpoint(args.checkpoint) if exists else None
    resumed = max((group.step_count for group in checkpoint.groups), default=0) if checkpoint else 0
    trainee = Exported(args) if kind == kinds.PTE else Compiled(args, checkpoint)
    with as_private_as(*filter(None, (args.model, args.weights))):
        return _train(args, trainee, resumed)


def _outputs(args: argparse.Namespace, trainee: Compiled | Exported, resumed: int) -> list[Path]:
    """The model's path, and the plot's if there is one."""
    source = trainee.source
    path = args.output or source.with_suffix(f".trained{trainee.outputs[0].suffix}")
    output = checked_output("--output", path, trainee.outputs, force=True)
    if same_file(output, args.checkpoint) or (args.plot and same_file(args.plot, args.checkpoint)):
        raise InvalidArgument("--output, --plot and --checkpoint must be different files")
    goes_on = args.new_data and isinstance(trainee, Compiled)  # which records its origin
    if args.checkpoint and same_file(output, source) and not goes_on:
        advice = "; name another file, or add --new-data if the data is new"
        raise InvalidArgument(
            f"--output cannot replace {source}, which --checkpoint resumes with"
            + advice * isinstance(trainee, Compiled)
        )
    # A run that goes on may replace its own results.
    force = args.force or bool(resumed and output.exists() and trainee.wrote(output))
    outputs = [checked_output("--output", output, trainee.outputs, force)]
    return outputs + ([checked_output("--plot", args.plot, PICTURES, force)] if args.plot else [])


def _data(args: argparse.Namespace, trainee: Compiled | Exported) -> tuple[Any, Subset | None, int]:
    """What to train on, what to validate with, and the number of examples to train on."""
    examples = trainee.read(args.data)
    remark(examples.summary)
    if examples.schema.classes:
        remark(f"classes, in the model's order: {listed(examples.schema.classes)}")
    training, validation = examples.usable, None
    if (share := _share(args.validation)) is not None:
        spans = examples.source_rows if (examples.schema.window or 1) > 1 else None
        seed = at_least(0, "--seed", args.seed)
        training, held = hold_out(training, examples.classes, share, seed, spans)
        validation = Subset(examples.arrays, held)
    elif args.validation is not None:
        others = trainee.read(args.validation)
        validation = Subset(others.arrays, others.usable)
    if validation:
        remark(f"training on {len(training):,}, and validating with {len(validation.rows):,}")
    whole = len(training) == len(examples.arrays[0])
    data = tuple(examples.arrays) if whole else Subset(examples.arrays, training)
    return data, validation, len(training)


def _share(validation: str | None) -> float | None:
    try:
        share = float(validation or "")
    except ValueError:
        return None
    if not 0 < share < 1:
        raise InvalidArgument(f"--validation must be a file, or between 0 and 1, not {validation}")
    return share


def _schedule(args: argparse.Namespace, trainee: Compiled | Exported, examples: int) -> Schedule:
    whole, rest = divmod(examples, at_least(1, "--batch-size", trainee.batch_size))
    batches = whole + (rest >= trainee.fewest_rows)
    accumulate = (trainee.settings | given(args, "accumulate")).get("accumulate", 1)
    steps_an_epoch = math.ceil(batches / at_least(1, "--accumulate", accumulate))
    total = at_least(1, "--epochs", args.epochs) * max(steps_an_epoch, 1)
    if args.warmup_steps > total and args.schedule != "constant":
        raise InvalidArgument(f"--warmup-steps is more than the whole run's {total:,} steps")
    return _SCHEDULES[args.schedule](
        warmup_steps=args.warmup_steps, total_steps=0 if args.schedule == "constant" else total
    )


def _train(
    args: argparse.Namespace, trainee: Compiled | Exported, resumed: int
) -> tuple[dict[str, Any], str]:
    output, *plots = _outputs(args, trainee, resumed)
    if plots:
        from ._curves import draw  # now, so that a missing library costs no training
    if args.momentum is not None and (args.optimizer or trainee.settings["optimizer"]) != "sgd":
        raise InvalidArgument("--momentum needs --optimizer sgd")
    data, validation, examples = _data(args, trainee)
    names = "lr", "weight_decay", "max_grad_norm", "nonfinite", "budget", "threads", *SIZING
    session = trainee.session(
        given(args, *names) | {"schedule": _schedule(args, trainee, examples)}
    )
    epochs: list[Epoch] = []

    def on_epoch(epoch: Epoch) -> None:
        epochs.append(epoch)
        if not args.json:
            show(str(epoch))

    session.fit(
        data,
        epochs=args.epochs,
        batch_size=trainee.batch_size,
        seed=args.seed,
        checkpoint=args.checkpoint,
        checkpoint_every=args.checkpoint_every,
        model_id=None if args.checkpoint is None else trainee.model_id,
        progress=not args.json,
        validation=validation,
        on_epoch=on_epoch,
        new_data=args.new_data,
    )
    steps, skipped = session.optimizer.step_count, session.optimizer.skipped_steps
    if not steps:
        raise NonFiniteGradient(f"every step was skipped, so {output} is not written")
    module: Any = session.module
    module.save(output)
    for path in plots:
        draw(epochs, path)
    result = {
        "output": str(output),
        "steps": steps,
        "resumed_at": resumed,
        "skipped_steps": skipped,
        "losses": [finite(epoch.loss) for epoch in epochs],
        "bytes": {**session.footprint._asdict(), "total": session.footprint.total},
    }
    if validation:
        result["validation_losses"] = [finite(epoch.validation_loss) for epoch in epochs]
        result["accuracies"] = [epoch.accuracy for epoch in epochs]
    lines = []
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
