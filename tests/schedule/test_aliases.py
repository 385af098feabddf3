"""A config's fields answer to the names that the first release gave them."""

from dataclasses import asdict, replace

import pytest

from tvm_fp8.schedule import Tcgen05Config, TileConfig


@pytest.mark.parametrize("config", [TileConfig, Tcgen05Config])
def test_an_alias_is_a_keyword_and_an_attribute(config):
    made = config(waves=2, wide=3)
    assert made == config(m_repeats=2, n_repeats=3) and (made.waves, made.wide) == (2, 3)
    assert replace(made, waves=4) == replace(made, m_repeats=4) == config(waves=4, wide=3)
    assert config(64, 1, 2).m_repeats == 2 and asdict(made).items() >= {"waves": 2, "wide": 3}.items()
