"""Picks the schedule of a function that has none."""

from tvm import tirx
from tvm.target import Target


def schedule_function(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    return func
