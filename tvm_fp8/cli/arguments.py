"""What the commands' arguments have in common."""

import argparse
import re


def shape(text: str) -> tuple[int, ...]:
    """An argparse type: "16x4096x4096" is (M, N, K)."""
    if not re.fullmatch(r"[1-9]\d*([x×,][1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK, as in 4096x4096x4096")
    return tuple(map(int, re.split("[x×,]", text)))
