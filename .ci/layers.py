#!/usr/bin/env python3
"""Fails if a file of `pool/src` imports against the order of the layers."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "pool/src"
# From the bottom up. Those on one line may not use each other.
LAYERS = [
    ["sync"],
    ["base"],
    ["backend"],
    ["order"],
    ["store"],
    ["space"],
    ["placement"],
    ["cache"],
    ["pool"],
    ["debug", "hint", "share"],
    ["top"],
    ["api"],
]
HEIGHT = {layer: height for height, layers in enumerate(LAYERS) for layer in layers}
# Loom's models are tests, which use the crate from outside.
TESTS = "models"


def faults(path: Path) -> Iterator[str]:
    layer = path.relative_to(SOURCE).parts[0]
    if layer not in HEIGHT:
        yield f"{path}: `{layer}` is no layer"
        return
    # From a layer's own `mod.rs`, one `super` already reaches the crate's root.
    depth = len(path.relative_to(SOURCE).parts) - (path.name == "mod.rs")
    way_out = re.compile(rf"\b(?:crate::|(?:super::){{{depth}}})(\w*)")
    code = re.split(r"^mod tests \{", path.read_text(), flags=re.MULTILINE)[0]
    for number, line in enumerate(code.splitlines(), 1):
        for used in way_out.findall(line.partition("//")[0]):
            if used not in HEIGHT:
                yield f"{path}:{number}: import from a layer, and not through the crate's root"
            elif used != layer and HEIGHT[used] >= HEIGHT[layer]:
                yield f"{path}:{number}: `{layer}` may not use `{used}`"


if __name__ == "__main__":
    paths = [path for path in sorted(SOURCE.glob("*/**/*.rs")) if path.parent.name != TESTS]
    sys.exit("\n".join(fault for path in paths for fault in faults(path)) or None)
