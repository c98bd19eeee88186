"""Budgets as people type them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firmstep import SGD, InvalidArgument, MemoryAllocationFailed
from support.optimizers import ones


def bytes_of(budget):
    try:
        return SGD([ones(1)], budget=budget).memory.budget
    except MemoryAllocationFailed as failure:
        return failure.available


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        (65536, [65536, 65536.0, np.int64(65536), "65536", "65,536", "65_536", "65536 bytes"]),
        (65536, ["64KiB", "64 KiB", " 64 kib\n", "64\u00a0KiB", "64Ki", "64.0KiB", "0.0625MiB"]),
        (64000, ["64kB", "64KB", "64 kb", "64000B", "64e3", "6.4E+4", 64e3]),
        (1_500_000, ["1.5 MB", "1,500,000", "1500 kB"]),
        (524288, [".5MiB", "0.5 MiB"]),
        (4_350_000, ["4.35MB"]),  # 4349999.999... in floating point
        (19865, ["19.4 KiB"]),  # a cap rounds down
        (2 * 2**30, ["2GiB"]),
        (10**12, ["1 TB"]),
        (0, [0, "0", "0 B"]),
    ],
)
def test_sizes(expected, spellings):
    assert [bytes_of(budget) for budget in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("message", "budgets"),
    [
        ("not a size", ["", ".", "KiB", "lots", "-1KiB", "64 KiBs", "1.2.3MB", "1,5 MB", "nan"]),
        ("not a size", ["64KiB 2", "0x1000", "50%", "9" * 5000, "1e999"]),
        ('ambiguous; write "64KiB" .* or "64KB"', ["64K", "64k"]),
        ("ambiguous", ["1.5M", "1,500 MB"]),
        ("whole number", [-1, 1.5, np.nan, np.inf, "1.5", "65.536", "1.5 B"]),
        ("bytes or text", [True, b"64KiB", [64], 1j]),
    ],
)
def test_what_is_not_clearly_a_size_is_refused(message, budgets):
    for budget in budgets:
        with pytest.raises(InvalidArgument, match=f"budget .*{message}"):
            bytes_of(budget)


@pytest.mark.parametrize("budget", [10**30, "9e99 TB"])
def test_a_budget_beyond_the_machine_is_only_a_cap(budget):
    assert SGD([ones(1)], budget=budget).step([ones(1)]).applied


@given(st.text("0123456789.,_ e+-kKMiBb", max_size=8) | st.text(max_size=5))
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        assert bytes_of(text) >= 0
    except InvalidArgument as error:
        assert repr(text) in str(error)
