"""Good and bad calls in any order: each error changes no byte, and the rest follow the maths."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from firmstep import MemoryAllocationFailed
from support import strategies
from support.optimizers import normal, ones, refused, snapshot
from support.reference import Reference

SPOILERS = {
    "nan": lambda g, w: g * np.float32("nan"),
    "infinity": lambda g, w: g + np.float32("inf"),
    "dtype": lambda g, w: g.astype(np.float64),
    "shape": lambda g, w: g[None],
    "the parameter itself": lambda g, w: w,
}
shapes = strategies.shapes.filter(lambda shape: 0 not in shape)


class Calls(RuleBasedStateMachine):
    @initialize(data=st.data(), kind=strategies.kinds, seed=strategies.seeds, defer=st.booleans())
    def create(self, data, kind, seed, defer):
        self.kind, self.rng = kind, np.random.default_rng(seed)
        params = {"a": self.parameter((3, 5)), "b": self.parameter((40,))}
        options = data.draw(strategies.settings_for(kind))
        options["max_grad_norm"] = data.draw(strategies.max_grad_norms)
        self.reference = Reference(kind, params, **options)
        self.opt = kind(params, **options, defer_state=defer, budget=3000)

    def parameter(self, shape):
        return strategies.any_dense_layout(self.rng, normal(self.rng, shape))

    def gradients(self):
        names = [name for name in self.rng.permutation(list(self.opt.params))]
        values = [normal(self.rng, self.opt.params[name].shape) for name in names]
        pairs = zip(names, values, strict=True)
        return {k: strategies.any_layout(self.rng, g) for k, g in pairs if self.rng.random() < 0.8}

    def fits(self, call):
        before = snapshot(self.opt)
        try:
            call()
        except MemoryAllocationFailed as failure:
            assert failure.required > failure.available == 3000
            assert snapshot(self.opt) == before
            return False
        return True

    @rule(bound=st.booleans())
    def step(self, bound):
        gradients = self.gradients()
        self.opt.bind(gradients if bound else None)
        if self.fits(lambda: self.opt.step(None if bound else gradients)):
            self.reference.step(gradients)

    @rule(spoiler=st.sampled_from(list(SPOILERS)))
    def bad_step(self, spoiler):
        name = self.rng.choice(list(self.opt.params))
        w = self.opt.params[name]
        with refused(self.opt, match=name):
            self.opt.step(self.gradients() | {name: SPOILERS[spoiler](ones(*w.shape), w)})

    @rule(data=st.data(), shape=shapes)
    def add_group(self, data, shape):
        params = {f"t{len(self.opt.params)}": self.parameter(shape)}
        options = data.draw(strategies.settings_for(self.kind))
        if self.fits(lambda: self.opt.add_group(params, **options)):
            self.reference.add_group(params, **options)

    @rule(clash=st.sampled_from(["name", "memory", "layout"]))
    def add_bad_group(self, clash):
        first = ones(4)
        name, last = {"name": ("a", ones(1)), "memory": ("y", first[3:])}.get(
            clash, ("y", ones(4)[::2])
        )
        with refused(self.opt, (ValueError, MemoryAllocationFailed)):
            self.opt.add_group({"x": first, name: last})

    @rule(data=st.data(), spoil=st.booleans())
    def change_settings(self, data, spoil):
        index = self.rng.integers(len(self.opt.groups))
        group, changes = self.opt.groups[index], data.draw(strategies.settings_for(self.kind))
        changes.pop("amsgrad", None)
        rest = {key: value for key, value in changes.items() if key != "lr"}
        if spoil:
            with refused(self.opt):
                group.update(**rest, lr=-1)
        elif self.fits(lambda: group.update(**rest, initial_lr=changes["lr"])):
            self.reference.groups[index].update(changes)

    @rule()
    def allocate_state(self):
        self.fits(self.opt.allocate_state)

    @invariant()
    def follows_the_reference(self):
        self.reference.assert_matches(self.opt, 1e-5)
        assert self.opt.memory.used <= 3000


TestCalls = Calls.TestCase
TestCalls.settings = settings(max_examples=60, stateful_step_count=30)
