import numpy as np
import pytest

from quantserve.quality.statistics import Histogram, Mean


def test_an_interval_holds_the_true_mean_19_times_in_20_though_neighbours_are_alike():
    random = np.random.default_rng(0)
    hits = 0
    for _ in range(1000):
        mean = Mean()
        for part in np.array_split(random.normal(3, 1, 40).repeat(16), 3):
            mean.add(part)
        low, high = mean.estimate().interval
        hits += low < 3 < high
    assert 930 <= hits <= 970


def test_a_quantile_is_numpys():
    values = np.random.default_rng(0).lognormal(-4, 2, 5000)
    histogram = Histogram()
    for part in np.array_split(values, 7):
        histogram.add(part)
    estimate = histogram.quantile(0.99)
    assert estimate.value == pytest.approx(np.quantile(values, 0.99, method="inverted_cdf"), rel=0.002)
    assert estimate.interval[0] < np.exp(-4 + 2 * 2.326) < estimate.interval[1]


def test_a_few_tokens_get_no_interval():
    mean, histogram = Mean(), Histogram()
    mean.add(np.arange(100.0))
    histogram.add(np.arange(100.0))
    assert mean.estimate().interval is None and histogram.quantile(0.99).interval is None
