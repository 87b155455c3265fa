"""Randomness as a hash of where and when, so that it does not depend on what was drawn before."""

import zlib

import numpy as np
from numpy.typing import ArrayLike

from gpuwatch.sim.activity import Floats


class Noise:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def uniform(self, purpose: str, where: ArrayLike, when: ArrayLike = 0) -> Floats:
        """From 0 to 1, by SplitMix64's finaliser."""
        salt = zlib.crc32(f"{self._seed} {purpose}".encode())
        bits = (np.asarray(where).astype(np.uint64) + (salt << 24)) * 0x9E3779B97F4A7C15
        bits = bits + np.asarray(when).astype(np.uint64)
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        return np.asarray(((bits >> 11) + 0.5) / 2**53)

    def bell(self, purpose: str, where: ArrayLike, when: ArrayLike = 0) -> Floats:
        """Logistic with a deviation of 1: like real readings, it has longer tails than a Gaussian."""
        draw = self.uniform(purpose, where, when)
        return np.asarray(np.log(draw / (1 - draw)) * 0.5513)
