"""How far the fastest lane gets ahead, where lanes are dealt equal documents and spend equal tokens."""

from __future__ import annotations

import math
from collections import defaultdict
from statistics import NormalDist

import numpy as np

from plait.analysis.lengths import pack_in
from plait.analysis.sampling import Sample
from plait.core import Op, SourcePath
from plait.ops.mix import Mix


def spends_tokens(lineage: list[Op]) -> bool:
    """Whether a source's documents are used up by their tokens, in a streaming pack or a mix by tokens."""
    if pack := pack_in(lineage):
        return not pack.traits.indexed
    by_tokens = any(isinstance(op, Mix) and op.options.by == "tokens" for op in lineage)
    return by_tokens and not lineage[0].traits.packed


def leads(
    chains: dict[SourcePath, list[Op]], samples: dict[SourcePath, Sample], used: dict[SourcePath, float], lanes: int
) -> dict[SourcePath, float]:
    """For each source, about how many times the mean lane's rows the fastest lane reads."""
    together = defaultdict(list)  # sources that are mixed before they are packed move at one speed
    for path, lineage in chains.items():
        together[pack_in(lineage) or path].append(path)
    found: dict[SourcePath, float] = {}
    for paths in together.values():
        mean, variance = np.sum([_yield(chains[path], samples[path]) * used[path] / lanes for path in paths], axis=0)
        found |= dict.fromkeys(paths, _lead(variance / mean**2, lanes) if mean and lanes > 1 else 1.0)
    return found


def _yield(lineage: list[Op], sample: Sample) -> np.ndarray:
    """The mean and the variance of what one stored row gives. A row that is filtered out gives nothing."""
    given: np.ndarray = np.ones(int(sample.unpacked.rows))
    if spends_tokens(lineage) and sample.unpacked.lengths:
        lengths, pack = np.concatenate(sample.unpacked.lengths), pack_in(lineage)
        given = pack.packer.kept(lengths) if pack else lengths
    elif pack_in(lineage):  # an indexed one
        return np.zeros(2)
    given = np.append(given, np.zeros(max(1, sample.rows, len(given)) - len(given)))
    return np.array([given.mean(), given.var()])


def _lead(spread: float, lanes: int) -> float:
    """`spread` is the variance of what a lane's rows give, over the square of its mean.

    That sum is taken to be lognormal, and the fastest lane is the one with the least. It reads more rows than the
    others, which narrows its spread, so the answer is found by repeating.
    """
    deviations, lead = NormalDist().inv_cdf(0.5 ** (1 / lanes)), 1.0  # the median of the greatest of so many normals
    for _ in range(20):
        variance = math.log1p(spread / lead)
        lead = math.sqrt(lead * math.exp(deviations * math.sqrt(variance) + variance / 2))
    return lead
