"""The features of a config, and the cost model that ranks candidates by them."""

import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig

from ..records import annotations
from ..records.record import Record
from ..schedule import stages
from .rules import spaces_of
from .space import Space

SEEDS = 24  # tilings that are tried before the model is trusted
_MOST_FIELDS = 24
_OUR_WIDTH = 6 + _MOST_FIELDS
_TVM_WIDTH = 164  # of PerStoreFeature
_FEWEST_TO_LEARN = 8
_XGBOOST = XGBConfig(max_depth=4, gamma=1e-5, eta=0.3, nthread=1)  # for dozens of samples, not thousands
_XGBOOST_SHARE = 0.25
_SHARPNESS = 12  # scores are odds of being a parent, and a config 5% slower should have half of them

# How an estimate's error, as a logarithm, varies between configs.
_ERROR = 0.08
_NOISE = 0.005
_DETAIL_WEIGHT = 0.1  # in the distance between two configs
_OPTIMISM = 1.0  # standard deviations


def _chosen(spaces: dict[str, Space], candidate: ms.MeasureCandidate) -> list[tuple[Space, int]]:
    texts = annotations.configs(stages.function(candidate.sch))
    found = [(spaces[key], spaces[key].index(Record.parse(str(text)))) for key, text in texts.items()]
    return [(space, index) for space, index in found if index is not None]


@derived_object
class MatmulFeatures(ms.feature_extractor.PyFeatureExtractor):
    """A row for each config: its fields, estimated time and problem. TVM's features for other blocks."""

    def extract_from(self, context: ms.TuneContext, candidates: list[ms.MeasureCandidate]) -> list[Any]:
        spaces, features = spaces_of(context), []
        pure = bool(candidates) and annotations.is_wholly_reserved(stages.function(candidates[0].sch))
        stock = [] if pure else ms.feature_extractor.PerStoreFeature().extract_from(context, candidates)
        for at, candidate in enumerate(candidates):
            ours = [_features(*x) for x in _chosen(spaces, candidate)]
            theirs = stock[at].numpy() if stock else np.zeros((0, _TVM_WIDTH))
            rows = np.zeros((max(len(ours) + len(theirs), 1), _OUR_WIDTH + _TVM_WIDTH), "float32")
            for row, values in zip(rows, ours, strict=False):
                row[: len(values)] = values
            rows[len(ours) : len(ours) + len(theirs), _OUR_WIDTH:] = theirs
            features.append(tvm.runtime.tensor(rows))
        return features


def _features(space: Space, index: int) -> list[float]:
    matmul = space.matmul
    extents = np.log2(np.maximum([matmul.rows, matmul.columns, matmul.depth, matmul.batches], 1))
    return [space.estimates[index], matmul.promotes, *extents, *space.values[index, :_MOST_FIELDS]]


class Correction:
    """The family's estimate, corrected by the trials of similar configs: a Gaussian process of its error.

    Trees cannot tell what they have not seen, and after a few dozen trials that is nearly everything.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.seconds: dict[int, float | None] = {}  # None for a failure

    def speeds(self, indices: Sequence[int]) -> np.ndarray:
        """Relative to the best trial, and optimistic where little is known."""
        expected = np.log(self.space.estimates)
        timed = {at: seconds for at, seconds in self.seconds.items() if seconds}
        if not timed:
            return np.exp(-expected[indices])
        seen, times = list(timed), np.log([*timed.values()])
        errors = times - expected[seen]
        among = self._likeness(seen, seen) + (_NOISE / _ERROR) ** 2 * np.eye(len(seen))
        likeness = self._likeness(indices, seen)
        weights = np.linalg.solve(among, likeness.T).T
        mean = expected[indices] + errors.mean() + weights @ (errors - errors.mean())
        spread = _ERROR * np.sqrt(np.maximum(1 - (weights * likeness).sum(axis=1), 0))
        return np.exp(times.min() - mean + _OPTIMISM * spread)

    def _likeness(self, first: Sequence[int], second: Sequence[int]) -> np.ndarray:
        a, b = self.space.values[first][:, None], self.space.values[second][None]
        apart = np.minimum(np.abs(np.log2((a + 0.5) / (b + 0.5))) + 0.25 * (a != b), 1)
        return np.exp(-apart @ np.where(self.space.is_detail, _DETAIL_WEIGHT, 1.0) / 2)


@derived_object
class CostModel(ms.cost_model.PyCostModel):
    """MetaSchedule's XGBoost model over `MatmulFeatures`, steadied by the schedule's own estimate.

    It ranks the heuristic's config first, then `seeds` different tilings, and then whatever looks fastest.
    """

    def __init__(self, seeds: int = SEEDS) -> None:
        self._seeds = seeds
        self._corrections: dict[Space, Correction] = {}
        self._trees = None
        if importlib.util.find_spec("xgboost"):
            self._trees = ms.cost_model.XGBModel(
                extractor=MatmulFeatures(),
                config=_XGBOOST,
                num_warmup_samples=_FEWEST_TO_LEARN,
                early_stopping_rounds=10,
            )
        else:
            message = "searching without XGBoost, which is not installed: pip install 'tvm-fp8[tune]'"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def load(self, path: str) -> None:
        if self._trees is not None:
            self._trees.load(path)

    def save(self, path: str) -> None:
        if self._trees is not None:
            self._trees.save(path)

    def update(self, context: ms.TuneContext, candidates: list[Any], results: list[Any]) -> None:
        spaces = spaces_of(context)
        for candidate, result in zip(candidates, results, strict=True):
            seconds = float(np.median([*map(float, result.run_secs)])) if result.run_secs else None
            for space, index in _chosen(spaces, candidate):
                self._correction(space).seconds[index] = seconds
        if self._trees is not None:
            self._trees.update(context, candidates, results)

    def predict(self, context: ms.TuneContext, candidates: list[Any]) -> np.ndarray:
        spaces = spaces_of(context)
        chosen = [_chosen(spaces, candidate) for candidate in candidates]
        trained = self._trees is not None and self._trees.data_size >= _FEWEST_TO_LEARN
        learned = self._trees.predict(context, candidates) if self._trees is not None and trained else None
        if not any(chosen):
            return np.random.default_rng().random(len(candidates)) if learned is None else learned

        speeds, priorities = np.ones(len(candidates)), np.zeros(len(candidates))
        for space in spaces.values():
            if mine := [(at, index) for at, x in enumerate(chosen) for own, index in x if own is space]:
                places, indices = map(list, zip(*mine, strict=True))
                correction, seeds = self._correction(space), space.seeds[: max(self._seeds, space.known)]
                speeds[places] *= correction.speeds(indices)
                untried = {
                    x: 2 - at / len(seeds) for at, x in enumerate(seeds) if x not in correction.seconds
                }
                priorities[places] += [untried.get(index, 0) for index in indices]
        if learned is not None:
            # Where TVM's rules schedule a part of the function, only the trees know about that part.
            pure = annotations.is_wholly_reserved(stages.function(candidates[0].sch))
            share = _XGBOOST_SHARE if pure else 1 - _XGBOOST_SHARE
            speeds = speeds ** (1 - share) * np.maximum(learned, 0.1) ** share
        return np.where(priorities > 0, priorities, (speeds / speeds.max()) ** _SHARPNESS)

    def _correction(self, space: Space) -> Correction:
        return self._corrections.setdefault(space, Correction(space))
