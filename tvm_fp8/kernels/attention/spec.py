"""All that tells one attention kernel from another. The batch and every length are symbolic."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ...hardware.formats import E4M3

HEAD_SIZES = (64, 128, 256)
UNIT = 128  # keys: the most that one transposed block of V holds

# Query i stands at key i + (keys - queries), at key i, or at key i + |keys - queries|, as in Relax.
Diagonal = Literal["last", "first", "absolute"]


class Tiling(NamedTuple):
    warpgroups: int
    rows: int  # of one warpgroup
    keys: int  # in a step
    width: int  # the columns of V in one MMA
    stages: int
    skew: bool = False  # a step's first product and the previous step's second are started together
    resident: int = 1  # the blocks that share a multiprocessor


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    d: int
    softmax_scale: float
    tiling: Tiling
    dtypes: tuple[str, str, str] = (E4M3.dtype,) * 3  # of Q, K and V
    out_dtype: str = "bfloat16"
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    score: str | None = None  # an expression in JSON: see `addressing.traced`
    sinks: bool = False
    lse: bool = False
    scales: tuple[bool, bool, bool] = (False, False, False)  # of each row of Q, each head of K and of V
    token_scales: bool = False  # of K and V, which lie as V does
    ragged: bool = False  # the sequences follow each other, and offsets say where
    page_size: int | None = None
    packed: bool = False  # the heads that share a key head take turns along the rows, which fills a tile
    diagonal: Diagonal = "last"
    ones: int = 0  # columns of ones after each head of V, by which its product also sums the probabilities

    @property
    def unit(self) -> int:
        """The keys in a transposed block of V."""
        return math.gcd(self.page_size or UNIT, UNIT)

    @property
    def piece(self) -> int:
        """The keys that one copy fetches."""
        return math.gcd(self.unit, self.tiling.keys)

    @property
    def in_parts(self) -> "AttentionSpec":
        """For splits of the keys, which `merge_func` then weighs."""
        return replace(self, out_dtype="float32", lse=True)

    @property
    def changes_scores(self) -> bool:
        """Whether a score is more than a product times its scales, or its row's scale is not positive."""
        return bool(self.softcap or self.score or self.softmax_scale <= 0)
