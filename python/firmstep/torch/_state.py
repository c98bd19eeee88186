"""Shows the core's state in `optimizer.state`, and takes in whatever is put there.

Loading a state dict is one way to put something there. Wrappers and users also assign entries,
delete them and edit them in place, and all of that must mean what it means in torch.
"""

from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._core import Core, Slot
from ._internals import dict_version, guard, local
from ._tensors import addresses
from ._views import FLOAT32_LIMIT, Checked, Views

State = MutableMapping[Tensor, Any]

_ONE = np.ones((), np.float32)  # adds in half the time of a plain 1
_STOPPED = np.float32(FLOAT32_LIMIT).tobytes()


class LiveState:
    """Following an edit has two halves: `check` may refuse it, and then `take` cannot fail."""

    def __init__(self) -> None:
        #: By index, each entry that is yet to be taken, and the views that it is for.
        self.pending: dict[int, tuple[Views, Checked]] | None = None
        self._views: dict[int, Views] = {}  # by the id of each parameter that has state
        self._counts = np.zeros(0, np.float32)  # each "step" tensor is a cell of this
        # The indices whose entries a step must write: new ones, and those in shared memory.
        self._to_show: set[int] = set()
        self._seen: State | None = None

    @property
    def has_history(self) -> bool:
        return bool(self._views)

    def is_as_before(self, state: State) -> bool:
        return (
            state is self._seen
            and list(map(dict_version, self._dicts)) == self._seen_versions
            and addresses(self._watched) == self._seen_addresses
            and self._have_the_same_strides(*self._matrices)
            and self._counts.tobytes() == self._seen_counts
        )

    def _remember(self, state: State) -> None:
        self._dicts = [one for one in (state, *state.values()) if isinstance(one, dict)]
        self._seen_versions = list(map(dict_version, self._dicts))
        self._watched = [local(t) for views in self._views.values() for t in views.tensors.values()]
        self._seen_addresses = addresses(self._watched)
        self._matrices = [t for t in self._watched if t.ndim > 1]  # t_() changes only the strides
        self._have_the_same_strides = guard(self._matrices)
        self._seen_counts = self._counts.tobytes()
        # Only a dict shows that it was edited, and not if another process edits shared tensors.
        is_shared = any(views.shared for views in self._views.values())
        self._seen = state if isinstance(state, dict) and not is_shared else None

    # ---- From torch to the core ----

    def check(self, core: Core, slots: list[Slot], state: State, loading: bool) -> None:
        """Checks the entries, and reserves their memory."""
        self._seen = None
        self._dicts, self._watched, self._matrices = [], [], []  # or replaced moments would live on
        pending = {}
        for index, slot in enumerate(slots):
            if (entry := state.get(slot.parameter)) or id(slot.parameter) in self._views:
                views = self._views_of(core, slot)
                pending[index] = views, views.read(entry or {}, loading)
        core.reserve([slots[index] for index, (_, entry) in pending.items() if entry.moments])
        self.pending = pending

    def take(self, core: Core, slots: list[Slot], state: State) -> None:
        """Copies the entries that `check` has passed into the core."""
        self._load_pending(core, slots, state)
        self._remember(state)  # in the caller's mode, since a guard fails in any other
        self.pending = None

    @torch.inference_mode(False)  # the tensors outlive this step
    def _load_pending(self, core: Core, slots: list[Slot], state: State) -> None:
        # Small state needs the exact count to resume with the same bits, however it is saved.
        self._counts = np.zeros(len(slots), "float32" if core.state_dtype == "float32" else float)
        stateful = set(filter(core.moment_count, core.handle.groups()))
        self._to_show = {index for index, slot in enumerate(slots) if slot.group in stateful}
        for index, (views, entry) in (self.pending or {}).items():
            self._views[id(slots[index].parameter)] = views
            views.load(core, slots[index], entry)
            self._show(views, index, state)
        for key, views in list(self._views.items()):
            if views.core is not core:  # its parameter is frozen or gone, and so is its core
                for moment in list(self._views.pop(key).tensors):
                    views.release(moment)

    # ---- From the core to torch ----

    def count_step(self, core: Core, slots: list[Slot], stepped: list[int], state: State) -> None:
        """As in torch, a parameter's entry appears with its first step."""
        if not stepped:  # edits may then be pending, and `_counts` may not match `slots` yet
            return
        if len(stepped) == len(slots):
            self._counts += _ONE
        else:
            self._counts[stepped] += 1
        self._seen_counts = self._counts.tobytes()
        if self._to_show and (new := self._to_show.intersection(stepped)):
            self.show(core, slots, sorted(new), state)

    def show(self, core: Core, slots: list[Slot], indices: list[int], state: State) -> None:
        with torch.inference_mode(False):
            for index in indices:
                self._show(self._views_of(core, slots[index]), index, state)
        self._remember(state)

    def _views_of(self, core: Core, slot: Slot) -> Views:
        return self._views.get(id(slot.parameter)) or Views(core, slot)

    def _show(self, views: Views, index: int, state: State) -> None:
        parameter, info = views.slot.parameter, views.core.inspect(views.slot)
        if not info.warm:
            self._views.pop(id(parameter), None)
            return
        self._views[id(parameter)] = views
        stops = info.step > FLOAT32_LIMIT and self._counts.dtype == np.float32
        self._counts[index] = FLOAT32_LIMIT if stops else info.step
        state[parameter] = views.show(state.get(parameter) or {}, self._counts[index, ...])
        if not views.shared:
            self._to_show.discard(index)

    def exact_entries(self, state: State) -> dict[Tensor, dict[str, Any]]:
        """For saving: copies of the entries whose "step" has stopped, with the true count."""
        exact = {}
        for views in self._views.values() if _STOPPED in self._counts.tobytes() else ():
            entry = state.get(views.slot.parameter)
            if entry and (count := views.count(entry)) > FLOAT32_LIMIT:
                step = torch.tensor(count, dtype=torch.float64, device="cpu")
                exact[views.slot.parameter] = {**entry, "step": step}
        return exact
