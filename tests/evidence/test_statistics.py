import hashlib
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from runs.evidence.statistics import Cells, mcnemar, newcombe, sign_flip, t_interval, wilson

counts = st.integers(0, 300)
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def test_wilson_gives_the_published_interval():
    assert wilson(13, 16) == pytest.approx((0.5699, 0.9341), abs=5e-5)


@seeded
@given(counts, counts, counts, st.integers(1, 300))
def test_the_interval_holds_the_difference_and_mirrors_when_the_sides_swap(both_passed, fixed, regressed, both_failed):
    cells = Cells(both_passed, fixed, regressed, both_failed)
    low, high = newcombe(cells)
    assert -1 - 1e-12 <= low <= cells.difference <= high <= 1 + 1e-12
    assert newcombe(Cells(both_passed, regressed, fixed, both_failed)) == pytest.approx((-high, -low))
    assert mcnemar(fixed, regressed) == pytest.approx(mcnemar(regressed, fixed))


@seeded
@given(counts, st.integers(1, 300))
def test_wilson_and_mcnemar_are_scipys(some, others):
    expected = stats.binomtest(some, some + others)
    assert wilson(some, some + others) == pytest.approx(expected.proportion_ci(method="wilson"), rel=1e-12, abs=1e-15)
    assert mcnemar(some, others) == pytest.approx(expected.pvalue, rel=1e-11)


def test_the_t_interval_is_scipys_paired_one():
    before, after = np.random.default_rng(0).random((2, 30))
    assert t_interval(list(after - before)) == pytest.approx(stats.ttest_rel(after, before).confidence_interval())
    assert t_interval([0.5]) is None


@seeded
@given(st.lists(st.sampled_from([-1, -2 / 3, -1 / 3, 0.1, 1 / 3, 2 / 3, 1]), min_size=2, max_size=9))
def test_a_small_sign_flip_test_is_scipys_exact_one(differences):
    expected = stats.permutation_test(
        (differences,), lambda x, axis: np.round(x.sum(axis), 9), permutation_type="samples", n_resamples=np.inf
    )
    assert sign_flip([0, *differences, 0]) == pytest.approx(expected.pvalue)


def test_a_large_sign_flip_test_is_close_to_the_exact_one():
    assert sign_flip([1] * 26 + [-1] * 14) == pytest.approx(mcnemar(26, 14), abs=0.01)


def test_the_sign_flips_are_those_that_the_format_describes():
    rng = random.Random(1)
    differences = [rng.gauss(0.2, 1) for _ in range(21)]
    extreme = 0
    for resample in range(9999):
        bits = hashlib.shake_256(b"heldout sign-flip 1" + resample.to_bytes(4, "big")).digest(3)
        total = sum(-d if bits[i // 8] >> (7 - i % 8) & 1 else d for i, d in enumerate(differences))
        extreme += abs(total) >= abs(sum(differences))
    assert sign_flip(differences) == (extreme + 1) / 10_000
