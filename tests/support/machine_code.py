"""Reads SASS, for what no simulator sees: which registers the assembler gave to MMAs that are in flight."""

import re
import subprocess

from cuda.pathfinder import find_nvidia_binary_utility

_OPERAND_REGISTERS = 4
_NO_RESULT = ("ST", "RED", "BAR", "BRA", "SYNCS", "WARPSYNC", "R2UR")


def instructions(cubin, folder):
    """With labels among them."""
    (folder / "kernel.cubin").write_bytes(cubin)
    command = [find_nvidia_binary_utility("nvdisasm"), "-c", folder / "kernel.cubin"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [x or label for x, label in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?) ?;|^(\.L\w+):", text, re.M)]


def overwritten_operands(code):
    """The instructions that, on some path, write a register from which a wgmma in flight takes A."""
    labels = {line: at for at, line in enumerate(code) if line.startswith(".L")}
    found, seen, waiting = set(), set(), [(0, (), frozenset())]
    while waiting:
        if (state := waiting.pop()) in seen or state[0] >= len(code):
            continue
        seen.add(state)
        at, groups, open_group = state
        guard, name, operands = re.match(r"(@\S+ )?(\S+) ?(.*)", code[at]).groups()
        if "GMMA" in name:
            if source := re.match(r"R\d+, R(\d+)", operands):
                open_group |= {int(source[1]) + x for x in range(_OPERAND_REGISTERS)}
            if "gsb0" in operands:
                groups, open_group = (*groups, open_group)[-16:], frozenset()
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[max(len(groups) - int(operands.split()[-1], 16), 0) :]
        elif (result := re.match(r"(?:P\w+, )?R(\d+)", operands)) and not name.startswith(_NO_RESULT):
            count = 4 if ".128" in name else 2 if ".64" in name or ".WIDE" in name or name == "CS2R" else 1
            if open_group.union(*groups) & {int(result[1]) + x for x in range(count)}:
                found.add(code[at])
        jumps = re.search(r"\((\.L\w+)\)", operands) if name.startswith("BRA") else None
        waiting += [(labels[jumps[1]], groups, open_group)] if jumps else []
        ends = name == "EXIT" or (name == "BRA" and "," not in operands)
        waiting += [] if ends and not guard else [(at + 1, groups, open_group)]
    return sorted(found)
