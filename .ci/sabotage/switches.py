"""Puts all of a file's mutants into its source at once, each behind a switch."""

from dataclasses import dataclass, field

import tree_sitter
import tree_sitter_rust

PARSER = tree_sitter.Parser(tree_sitter.Language(tree_sitter_rust.language()))
OPERATIONS = {"binary_expression", "compound_assignment_expr", "unary_expression"}


@dataclass
class Site:
    """An expression, or with no length a place to insert at, and each mutant's code for it."""

    start: int
    end: int
    genre: str
    mutants: dict[int, bytes] = field(default_factory=dict)


def sites_of(source: bytes, mutants: dict[int, dict]) -> list[Site]:
    """Outer sites come first. A mutant that has no place for a switch is left out."""
    root, lines = PARSER.parse(source).root_node, source.decode().splitlines(keepends=True)

    def offset(at: dict) -> int:
        before = "".join(lines[: at["line"] - 1]) + lines[at["line"] - 1][: at["column"] - 1]
        return len(before.encode())

    sites: dict[tuple[int, int, str], Site] = {}
    for number, mutant in mutants.items():
        start, end = offset(mutant["span"]["start"]), offset(mutant["span"]["end"])
        genre, code = mutant["genre"], mutant["replacement"].encode()
        node = root.descendant_for_byte_range(start, end)
        if genre.endswith("Operator") and node.parent.type in OPERATIONS:
            outer = node.parent.byte_range
            code = source[outer[0] : start] + code + source[end : outer[1]]
            place = (*outer, "expression")
        elif genre == "MatchArmGuard":
            place = (start, end, "expression")
        elif genre == "MatchArm":
            place = (source.index(b"=>", start),) * 2 + (genre,)
        elif genre == "FnValue":
            place = (start, start, genre)
        else:
            continue
        sites.setdefault(place, Site(*place)).mutants[number] = code
    return sorted(sites.values(), key=lambda it: (it.start, it.start < it.end, -it.end))


def weave(source: bytes, sites: list[Site]) -> tuple[bytes, list[tuple[range, list[int]]]]:
    """Returns the new source, and which mutants are to blame for an error in each part of it."""
    out, blame = bytearray(), []
    left = [site for site in reversed(sites) if site.mutants]

    def copy(start: int, end: int) -> None:
        while left and left[-1].start < end:
            site = left.pop()
            out.extend(source[start : site.start])
            begin = len(out)
            switch(site)
            blame.append((range(begin, len(out)), list(site.mutants)))
            start = site.end
        out.extend(source[start:end])

    def switch(site: Site) -> None:
        ask = f"crate::bug(&{list(site.mutants)})".encode()
        if site.genre == "MatchArm":
            out.extend(b"if " + ask + b" == 0 ")
            return
        returns = site.genre == "FnValue"
        out.extend(b"(match " + ask + b" { 0 => {")
        copy(site.start, site.end)
        for place, (number, code) in enumerate(site.mutants.items(), 1):
            out.extend(b"} %d => " % place)
            begin = len(out)
            out.extend((b"{ return " if returns else b"{ ") + code + b" ")
            blame.append((range(begin, len(out) + 1), [number]))
        out.extend(b"} _ => unreachable!() })" + (b";" if returns else b""))

    copy(0, len(source))
    return bytes(out), blame
