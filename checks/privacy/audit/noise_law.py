"""How a run's noise is correlated across rounds, and a test of whether two runs' noise is alike.

Noise can differ from its claim and leak nothing. Buffers that are lost in a resume, for one, cut
columns of the matrix short. The run is then another mechanism than the one that was accounted for.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from fedbound.checks.judging.evidence import Array
from fedbound.checks.privacy.audit.attack import Rates, Sampler
from fedbound.checks.privacy.audit.family import Outcome
from fedbound.sim.noise.matrix import NoiseMatrix
from fedbound.theory.privacy.tradeoff import EPSILONS, TradeOff

WIDTH = 512  # entries of the outputs; each is another sample of the noise
_SAMPLES = 400  # for each round, which estimate a variance to within about a tenth
_FEWEST_RUNS, _COUNTED_RUNS = 16, 100
_BATCH = 16  # runs at a time, to bound the memory
_FLOOR = 1e-12  # of the largest variance, so that a direction without noise can be divided by


class Noise(NamedTuple):
    """A sampler of outputs on zeros, as [trial, round, entry], with their covariance by round."""

    sampler: Sampler
    covariance: Array


def surveyed(noise: Sampler, rounds: int) -> Noise:
    """Return the noise with an estimate of its covariance, which all tests of it then share."""
    batches = -(-max(_FEWEST_RUNS, _SAMPLES * rounds // WIDTH) // _BATCH)
    found = np.zeros((rounds, rounds))
    for _ in range(batches):
        outputs = noise(_BATCH)
        found += np.cov(np.concatenate(outputs - outputs.mean(0), axis=1)) / batches
    return Noise(noise, found + np.eye(rounds) * (_FLOOR * found.diagonal().max() or 1))


def precision(covariance: Array) -> Array:
    """Return the inverse, scaled to a largest entry of 1."""
    inverse = np.linalg.inv(covariance)
    return inverse / inverse.diagonal().max()


def white(matrix: NoiseMatrix) -> Noise:
    """Return the noise that a matrix should give."""
    rounds, rng = matrix.rounds, np.random.default_rng(0)
    inverse = np.array([np.pad(matrix.inverse_row(t), (0, rounds - 1 - t)) for t in range(rounds)])
    return surveyed(lambda trials: inverse @ rng.standard_normal((trials, rounds, WIDTH)), rounds)


def law_outcome(probe: str, expected: Noise, observed: Noise, level: float) -> Outcome:
    """Try to tell two kinds of noise apart, whatever their scales. If they are alike, nothing can.

    The statistic compares the two mixtures of rounds in which the observed noise is loudest and
    quietest, beside the expected. These and its threshold are fixed before the runs are counted.
    """
    axes = eigh(observed.covariance, expected.covariance)[1][:, [0, -1]].T

    def ratios(noise: Noise, trials: int) -> Array:
        batches = (noise.sampler(min(_BATCH, trials - done)) for done in range(0, trials, _BATCH))
        quiet, loud = np.concatenate([np.linalg.norm(axes @ one, axis=2) for one in batches]).T
        return np.arctan2(loud, quiet)

    threshold = np.mean([ratios(noise, _FEWEST_RUNS) for noise in (expected, observed)])
    counts = [[(ratios(noise, _COUNTED_RUNS) > threshold).sum()] for noise in (expected, observed)]
    rates = Rates.of(np.array(counts), _COUNTED_RUNS, level)
    return Outcome(probe, 0, TradeOff(0 * EPSILONS), rates)
