"""Real networks fit their budgets with the same bits, and a refusal's advice is true."""

import functools
import os
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from models import Classifier, LastState, Residual, TransformerBlock, conv, head, workload
from torch import nn

import firmstep
from engine.compare import Probe
from engine.plans import Planner, small_scale
from firmstep._compiler.place import Block, live_sizes
from firmstep._compiler.stages import Slicing

KIB = 1024
FITS_IN = {"convnet": 144, "motion": 512, "resnet_8": 6144}


@functools.cache
def reference(name):
    return Planner(*workload(name))


def images():
    blocks = [*conv(2, 4), nn.Dropout(0.2), Residual(4, 4, 1), Residual(4, 6, 2), *conv(6, 6)]
    return Classifier(*blocks, *head(6, 3)), (torch.randn(5, 2, 6, 6), torch.randint(3, (5,)))


def pooled():
    layers = [nn.Conv1d(2, 5, 3), nn.ReLU(), nn.MaxPool1d(3, 2), nn.Conv1d(5, 4, 2), nn.Tanh()]
    model = Classifier(*layers, nn.Dropout(0.2), nn.Flatten(), nn.Linear(16, 3))
    return model, (torch.randn(7, 2, 13), torch.randint(3, (7,)))


def tokens(rows=3):
    blocks = [TransformerBlock(8, 2), nn.Dropout(0.2), TransformerBlock(8, 2)]
    model = Classifier(nn.Embedding(64, 8), *blocks, nn.LayerNorm(8), nn.Linear(8, 64))
    return model, tuple(torch.randint(64, (2, rows, 6)))


def words():
    layers = [nn.Linear(4, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 9)]
    return Classifier(*layers), (torch.randn(3, 4, 4), torch.randint(9, (3, 4)))


def one_image():
    """Its slices are lines of pixels, whose neighbours a convolution reads."""
    layers = [nn.Conv2d(2, 3, 1), nn.Tanh(), *conv(3, 3), nn.Conv2d(3, 3, 3, padding=1)]
    return Classifier(*layers, *head(3, 3)), (torch.randn(1, 2, 4, 4), torch.randint(3, (1,)))


def one_text():
    return tokens(1)


def side_by_side():
    """The second sum reads the first, and both are written straight into one joined value."""

    def sums(layer, x):
        first = (x := layer(x)).sum(0)
        return x * torch.cat([first, (x * first).sum(0)]).softmax(0).view(2, -1).sum(0)

    return Probe(sums, (6,), nn.Linear(6, 6)), (torch.randn(9, 6) / 3,)


def recurrent():
    model = Classifier(LastState(nn.GRU(3, 4, batch_first=True)), nn.Linear(4, 3))
    return model, (torch.randn(5, 5, 3), torch.randint(3, (5,)))


@pytest.mark.parametrize(
    ("make", "mechanisms"),
    [
        (images, ["repeats", "in place", "threads", "local memory"]),
        (pooled, ["turns"]),
        (tokens, ["turns"]),
        (words, ["parts of rows"]),
        (one_image, ["threads"]),
        (one_text, ["repeats", "threads"]),
        (side_by_side, ["slices"]),
        (recurrent, ["turns"]),
    ],
)
def test_every_plan_of_a_small_network_has_the_same_formulas(make, mechanisms):
    torch.manual_seed(0)
    planner, seen = Planner(*make()), Counter()
    with small_scale():
        programs = [planner.plan(), *map(planner.smallest, Slicing)]
    for program in programs:
        rows = len(planner.batch[0])
        seen.update(planner.assert_same_formulas(program, rows, 2))
        seen["repeats"] += bool(program.image.notes["plan"]["recomputed layers"])
        planner.assert_same_bits(program, rows, 3)
        planner.assert_same_bits(program, rows // 2, 2)
    assert [name for name in mechanisms if not seen[name]] == []


@pytest.mark.parametrize("name", FITS_IN)
def test_a_reference_model_fits_with_little_waste(name):
    planner = reference(name)
    least = planner.refusal().required
    assert least <= FITS_IN[name] * KIB
    assert planner.refusal(least - 1).required == least
    for budget in (None, least * 5 // 4, least):
        program = planner.plan(budget)
        assert program.plan.nbytes <= (budget or program.plan.nbytes)
        planner.assert_same_bits(program, 5, 2)
        blocks = [Block(*block[2:5]) for block in program.image.notes["plan"]["blocks"]]
        assert program.image.header.routines[0].work_size <= 1.05 * live_sizes(blocks).max()


def test_the_budget_that_a_refusal_names_fits_where_a_search_for_it_would_miss():
    layers = nn.GRU(2, 5, batch_first=True), nn.BatchNorm1d(2)
    model = Probe(lambda gru, norm, x: norm(gru(x)[0]), (2, 2), *layers)
    planner = Planner(model, [torch.randn(4, 2, 2)])
    least = planner.refusal().required
    assert planner.plan(least).plan.nbytes <= least


@pytest.mark.parametrize(("shape", "axis"), [((1024, 32), 0), ((1, 1024, 32), 1)])
def test_a_maximum_over_the_axis_that_is_sliced_has_its_gradient(shape, axis):
    """As in a network over a cloud of points."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64))
    model = Probe(lambda f, x: (y := f(x)) * y.max(axis, True).values, shape[1:], layers)
    planner = Planner(model, [torch.randn(shape)])
    for budget in (None, planner.refusal().required):
        planner.assert_same_bits(planner.plan(budget), shape[0], 2)


def test_a_pooling_that_is_joined_to_its_own_input_is_recomputed():
    """The pooling reads and writes parts of one buffer."""

    def pyramid(first, last, x):
        y = first(x)
        return last(torch.cat([y, nn.functional.max_pool1d(y, 2)], 2))

    torch.manual_seed(0)
    model = Probe(pyramid, (3, 12), nn.Conv1d(3, 16, 1), nn.Conv1d(16, 4, 1))
    planner = Planner(model, [torch.randn(5, 3, 12)])
    planner.assert_same_bits(planner.keeping(lambda: False), 5, 1)


@pytest.mark.parametrize("backend", firmstep.backends())
def test_overlapping_pooling_windows_give_the_same_bits_on_every_backend(backend):
    torch.manual_seed(0)
    model = Probe(lambda x: nn.functional.max_pool1d(x, 7, 1), (1, 200))
    planner = Planner(model, [torch.randn(2, 1, 200)])
    planner.assert_same_bits(planner.plan(), 2, 1, backend)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_optimizers_that_a_refusal_names_fit_and_no_others_do(accumulate):
    planner = reference("convnet")
    budget = planner.refusal(accumulate=accumulate).required - 30 * KIB
    message = str(planner.refusal(budget, accumulate=accumulate))
    sgd = {"optimizer": "sgd", "momentum": 0.9}
    for advice, settings in {
        ' state_dtype="bfloat16"': {"state_dtype": "bfloat16"},
        ': state_dtype="int8"': {"state_dtype": "int8"},
        "SGD with momentum": sgd,
        'SGD with momentum and state_dtype="int8"': sgd | {"state_dtype": "int8"},
        "SGD without momentum": {"optimizer": "sgd"},
    }.items():
        fits = planner.refusal(accumulate=accumulate, **settings).required <= budget
        assert bool(re.search(f"(?<!and){advice} \\(", message)) == fits, advice


@pytest.mark.parametrize("share", [0.95, 0.5])
def test_the_batch_that_a_refusal_names_fits(share):
    planner = reference("motion")
    budget = int(share * planner.refusal().required)
    rows = int(re.search(r"about (\d+) rows", str(planner.refusal(budget)))[1])
    model, batch = workload("motion")
    program = firmstep.compile(model, [x[:rows] for x in batch], budget=budget)
    assert 0.85 * budget < program.plan.nbytes <= budget


def test_the_count_of_weights_that_a_refusal_names_fits():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(20)))
    batch = torch.randn(64, 16), torch.randn(64, 16)
    planner = Planner(model, batch, loss="mse")
    budget = planner.refusal().required * 3 // 4
    count = int(
        re.search(r"training about ([\d,]+)", str(planner.refusal(budget)))[1].replace(",", "")
    )
    layers = [f"{number}.*" for number in range(count // (17 * 16))]
    assert (
        firmstep.compile(model, batch, loss="mse", train=layers, budget=budget).plan.nbytes
        <= budget
    )


def test_a_budget_with_room_to_spare_changes_nothing():
    planner = reference("convnet")
    assert planner.plan(1 << 30).plan.nbytes == planner.plan().plan.nbytes


def test_another_process_compiles_the_same_bytes(tmp_path):
    """Its strings hash in another way, and its objects lie at other addresses."""
    code = "import firmstep, models; firmstep.compile(*models.workload('motion'), budget=480 << 10)"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"{code}.save('other.fprog')"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    ours = reference("motion").plan(480 * KIB).image.data
    assert (tmp_path / "other.fprog").read_bytes() == ours.tobytes()


def test_frozen_layers_ahead_of_a_small_head_run_in_slices_too():
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), *head(16, 10))
    batch = torch.randn(16, 1, 8, 8), torch.randint(10, (16,))
    activations = 16 * 16 * 6 * 6 * 4
    firmstep.compile(model, batch, loss="cross_entropy", train=["4.*"], budget=activations // 2)


def test_not_even_one_sequences_logits_need_exist_at_once():
    words, tokens = 4000, 64
    model = nn.Sequential(nn.Embedding(words, 32), nn.Linear(32, 32), nn.Linear(32, words))
    batch = torch.randint(words, (3, tokens)), torch.randint(words, (3, tokens))
    options = {"loss": "cross_entropy", "train": ["1.*"]}
    small = firmstep.compile(model, batch, budget=4 * tokens * words // 4, **options).session()
    large = firmstep.compile(model, batch, **options).session()
    for _ in range(2):
        assert small.train_step(*batch) == large.train_step(*batch)
