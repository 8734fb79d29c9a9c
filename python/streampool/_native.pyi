from collections.abc import Sequence

VERSION: str

def command(arguments: Sequence[str]) -> int: ...
