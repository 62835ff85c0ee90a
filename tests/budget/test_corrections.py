import random

import pytest

from relight.budget.corrections import Fit, Sample


def fitted(*samples):
    fit = Fit()
    for each in samples:
        fit.learn(Sample(*each))
    return fit


def test_a_smaller_batch_does_not_lower_what_a_larger_one_took():
    assert fitted((110, 0, 1100), (100, 0, 1000)).at(110) == (0, 1100, 0)


@pytest.mark.parametrize("seed", range(20))
def test_a_few_samples_bound_every_size_and_the_doubt_covers_what_is_too_much(seed):
    draw = random.Random(seed)
    a, b, c = (draw.choice([0, draw.uniform(1, scale)]) for scale in (1e6, 1e3, 2))
    sizes = draw.sample([100, 200, 400, 800, 1600], draw.randint(1, 4))
    fit = fitted(*[(n, 0, round(a + b * n + c * n * n)) for n in sizes])
    for n in range(10, 2 * max(sizes), 7):
        (_, rise, doubt), real = fit.at(n), a + b * n + c * n * n
        assert real - 10 <= rise
        assert rise - real <= max(doubt, 0.25 * real) + 10
    for n in (3 * max(sizes), 10 * max(sizes)):
        assert fit.at(n).rise >= 0.999 * (a + b * n + c * n * n) - 100


def test_a_loss_that_was_large_once_is_expected_at_other_sizes_too():
    fit = fitted((100, 0, 10), (400, 0, 40), (200, 0, 1000))
    assert [fit.at(n).rise for n in (100, 200, 400)] == [250, 1000, 1000]


def test_the_first_steps_sample_is_in_doubt_until_another_replaces_it():
    fit = fitted((100, 0, 5000, True))
    assert fit.at(100).doubt >= 5000
    fit.learn(Sample(98, 0, 300))
    assert fit.at(98) == (0, 300, 0)
