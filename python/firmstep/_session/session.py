"""Joins a module, which computes gradients, to an optimizer, which applies them."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol

from .._base.arguments import at_least, flag
from .._base.errors import InvalidArgument
from .._base.files import FilePath
from .._base.tensors import Array, Tensors, address_of, as_array, named
from .._base.torch_memory import is_torch, mark_written
from .._formats.checkpoint.extras import frozen_arrays
from .._optimizer.gradients import by_name
from .._optimizer.optimizer import Optimizer
from .accumulator import Accumulator
from .fingerprint import checksum
from .footprint import Footprint
from .position import Epoch


class Module(Protocol):
    """What a session needs of a model. It also uses these members, where they exist:

    - `evaluate(*batch) -> loss`: a forward pass in evaluation mode.
    - `accuracy(*batch)`: the share of the labels that it gets right, or None if it has no classes.
    - `gradients`: the mapping that `forward_backward` returns, if its arrays never change.
    - `buffers`: other arrays that training changes in place, by name. Checkpoints include them.
    - `batch_size`: the only one that it takes. Or `batch_sizes`: a range of them, and
      `evaluation_sizes` if `evaluate` takes others.
    - `identity`: a number or text that a resumed run's module must share.
    - `planned_bytes`: the engine's memory, parameters and gradients included.
    """

    @property
    def parameters(self) -> Mapping[str, Any]: ...

    def forward_backward(self, *batch: Any) -> tuple[Any, Tensors]: ...


class Session:
    """Trains those of a module's parameters that the optimizer has.

    With `accumulate` above one, each step applies the mean gradient of that many batches. Their
    sum is reserved now, inside the optimizer's budget if it has one.
    """

    def __init__(self, module: Module, optimizer: Optimizer, *, accumulate: int = 1) -> None:
        if not (hasattr(module, "parameters") and hasattr(module, "forward_backward")):
            raise InvalidArgument(
                f"a module has `parameters` and `forward_backward`, unlike {type(module).__name__}"
            )
        self.module = module
        self.optimizer = optimizer
        self._handle = optimizer.handle
        self.accumulate = at_least(1, "accumulate", accumulate)
        self._sum: Accumulator | None = None
        self._epochs_run = 0
        #: The path and the weights of a `fit` that broke off before it had saved any training.
        self._broken_off: object = None
        self._follow_optimizer()
        for name, buffer in getattr(module, "buffers", {}).items():
            self._keep_in_checkpoints(name, buffer)

    def _keep_in_checkpoints(self, name: str, buffer: Any) -> None:
        array = as_array(buffer, "buffer", name)
        if name in self.optimizer.frozen:  # from a load that came before this session
            loaded = as_array(self.optimizer.frozen[name], "frozen tensor", name)
            if (loaded.dtype, loaded.shape) != (array.dtype, array.shape):
                raise InvalidArgument(f"the optimizer's {name!r} does not fit the module's buffer")
            array[...] = loaded
            mark_written([buffer])
        self.optimizer.frozen[name] = buffer if is_torch(buffer) else array

    def _check_parameters(self) -> dict[str, Array]:
        """The module's parameters as they are now, among which must be the optimizer's."""
        parameters = {
            name: as_array(value, "parameter", name)
            for name, value in named(self.module.parameters, "parameter")
        }
        for name, value in self.optimizer.params.items():
            own = parameters.get(name)
            if own is None or (own.size and address_of(own) != address_of(value)):
                raise InvalidArgument(
                    f"the optimizer's parameter {name!r} is not the module's, so the module would "
                    "never learn; build the optimizer from module.parameters, and change those "
                    "only in place"
                )
        return parameters

    def _follow_optimizer(self) -> None:
        """Called again whenever the optimizer has gained parameters."""
        trained = self.optimizer.params
        self._sizes = {name: value.nbytes for name, value in self._check_parameters().items()}
        if self.accumulate > 1:
            self._sum = self._new_sum()
        self._frozen = self._sizes.keys() - trained.keys()
        self._trained = len(trained)
        fixed = getattr(self.module, "gradients", None)
        self._fixed_gradients = None if isinstance(fixed, list) else fixed
        self._binding: object = ()  # equals no binding of the optimizer's
        self._bound_ids: list[int] | None = None

    def _new_sum(self) -> Accumulator:
        return Accumulator(self._handle)

    def train_step(self, *batch: Any) -> float:
        """Runs a batch forward and backward, steps if one is due, and returns the batch's loss."""
        optimizer, handle = self.optimizer, self._handle
        if len(handle.params) != self._trained and not self.pending_batches:
            self._follow_optimizer()
        result, gradients = self.module.forward_backward(*batch)
        loss = float(result)
        if self._sum:
            self._sum.add(self._without_frozen(gradients))
            if self._sum.batches == self.accumulate:
                self.flush()
        elif gradients is self._fixed_gradients and gradients is not None:
            # Unlike an engine's read-only mapping, a dict may have been given new arrays.
            ids = [*map(id, gradients.values())] if isinstance(gradients, dict) else None
            if handle.bound is not self._binding or ids != self._bound_ids:
                optimizer.bind(self._without_frozen(gradients))
                self._binding, self._bound_ids = handle.bound, ids
            optimizer.step()
        elif type(gradients) is dict and not self._frozen:
            optimizer.step(gradients)
        else:
            optimizer.step(self._without_frozen(gradients))
        return loss

    def _without_frozen(self, gradients: Tensors) -> dict[str, Any]:
        given = by_name(gradients, self._sizes)
        return {name: value for name, value in given.items() if name not in self._frozen}

    @property
    def pending_batches(self) -> int:
        """How many batches have been accumulated since the last step."""
        return self._sum.batches if self._sum else 0

    def flush(self) -> None:
        """Steps now with the mean of any pending batches. They are gone even if it is refused."""
        if self._sum and self._sum.batches:
            self.optimizer.step(self._sum.take_mean())

    def eval_step(self, *batch: Any) -> float:
        """The loss of a batch, with no update."""
        if evaluate := getattr(self.module, "evaluate", None):
            return float(evaluate(*batch))
        buffers = self._buffers().values()
        before = [buffer.copy() for buffer in buffers]
        try:
            return float(self.module.forward_backward(*batch)[0])
        finally:  # running statistics must not learn from this batch
            for buffer, values in zip(buffers, before, strict=True):
                if buffer.flags.writeable:
                    buffer[...] = values

    def _buffers(self) -> dict[str, Array]:
        buffers = getattr(self.module, "buffers", {})
        return {name: as_array(buffer, "buffer", name) for name, buffer in buffers.items()}

    def fit(
        self,
        *data: Any,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        checkpoint: FilePath | None = None,
        checkpoint_every: int | None = None,
        model_id: str | None = None,
        progress: bool = False,
        validation: Any = None,
        on_epoch: Callable[[Epoch], object] | None = None,
        new_data: bool = False,
    ) -> list[float]:
        """Trains, and gives each epoch's loss.

        Args:
            data: An array for each of the module's inputs. Or one source of batches: a list, a
                generator, a DataLoader, or a function that gives one for an epoch's number.
            epochs: In all, counting those in the checkpoint.
            batch_size: None is the module's own, or else 32.
            shuffle: None shuffles arrays, and takes batches as they come.
            checkpoint: A file to save to as training goes, and to resume from if it exists.
            checkpoint_every: Steps between saves. None saves every 30 seconds.
            model_id: A checkpoint saved under another is refused, even if its shapes fit.
            progress: Shows a progress bar, which needs tqdm.
            validation: A tuple of arrays, or a source of batches, to measure after each epoch.
            on_epoch: Is given each epoch's figures, starting with those in the checkpoint.
            new_data: A checkpoint of other data is not refused: a new run starts from its
                weights, moments and step count, and takes its place.
        """
        from .batches import batches_of  # imported late, to keep `import firmstep` quick
        from .fit import fit
        from .resume import Saver
        from .validation import Validation

        epochs = at_least(0, "epochs", epochs)
        saved = checkpoint is not None
        batches = batches_of(data, self.batch_sizes, epochs, batch_size, shuffle, seed, saved)
        if checkpoint_every is not None:
            at_least(1, "checkpoint_every", checkpoint_every)
            if checkpoint is None:
                raise InvalidArgument("checkpoint_every needs a checkpoint to save to")
        if flag("new_data", new_data) and checkpoint is None:
            raise InvalidArgument("new_data needs a checkpoint to go on from")
        self._check_parameters()
        held_out = None if validation is None else Validation(self, validation, epochs, batch_size)
        saver, first = None, self._epochs_run  # a further call must not repeat the last one's order
        if checkpoint is not None:
            run = batches.identity() | self._identity(model_id)
            last, self._broken_off = self._broken_off, None
            retry = last is not None and last == (checkpoint, checksum(self._saved_tensors()))
            check, first = self._check_saved, 0
            saver = Saver(self.optimizer, checkpoint, checkpoint_every, run, retry, new_data, check)
        with saver.claim() if saver else nullcontext():
            self.flush()
            try:
                numbers = range(first, first + epochs)
                losses = fit(self, batches, numbers, saver, held_out, on_epoch, progress)
            except BaseException:
                if saver and saver.at_start:
                    self._broken_off = checkpoint, checksum(self._saved_tensors())
                raise
            finally:
                if self._sum:
                    self._sum.clear()  # what an interrupted run leaves must not leak into another
        self._epochs_run = first + len(losses)
        return losses

    @property
    def batch_sizes(self) -> range | None:
        """Those that the module trains on, or None for any."""
        only = getattr(self.module, "batch_size", None)
        return range(only, only + 1) if only else getattr(self.module, "batch_sizes", None)

    def _identity(self, model_id: str | None) -> dict[str, Any]:
        """All but the data that a resumed run must share with the saved one."""
        optimizer = self.optimizer
        saved = set(map(address_of, self._saved_tensors()))
        parameters = [array for _, array in sorted(self._check_parameters().items())]
        unsaved = [array for array in parameters if array.size and address_of(array) not in saved]
        return {
            "model": str(model_id),
            "program": getattr(self.module, "identity", None),
            "frozen parameters": checksum(unsaved),
            "accumulate": self.accumulate,
            "optimizer": optimizer.algorithm,
            "state dtype": optimizer.state_dtype,
        }

    def _check_saved(self) -> None:
        """A checkpoint must hold the tensors that the module uses now."""
        self._check_parameters()
        saved = frozen_arrays(self.optimizer.frozen)
        for name, buffer in self._buffers().items():
            if buffer.size and (name not in saved or address_of(saved[name]) != address_of(buffer)):
                raise InvalidArgument(
                    f"the module's buffer {name!r} is not the array that it had when the session "
                    "was made, so a checkpoint would miss it; change it only in place"
                )

    def _saved_tensors(self) -> list[Array]:
        return [*self.optimizer.params.values(), *frozen_arrays(self.optimizer.frozen).values()]

    @property
    def footprint(self) -> Footprint:
        sums = self._sum.nbytes if self._sum else 0
        return Footprint(
            sum(self._sizes.values()),
            getattr(self.module, "planned_bytes", None),
            self.optimizer.memory.used - (sums if self._sum and self._sum.in_arena else 0),
            sums,
        )
