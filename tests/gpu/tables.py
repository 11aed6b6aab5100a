"""Figures, and tables of them, in the Markdown of docs/performance.md."""

from collections.abc import Iterable

KIB, MIB = 1 << 10, 1 << 20
TIMES = "\N{MULTIPLICATION SIGN}"


def size(count: int) -> str:
    return f"{count // MIB} MiB" if count >= MIB else f"{count // KIB} KiB"


def number(value: float, digits: int = 1) -> str:
    return f"{value:.{digits}f}" if value < 100 else f"{value:,.0f}"


def versus(ours: float, peer: float, digits: int = 1) -> str:
    """Two costs, and how many times smaller ours is."""
    gain = f" ({peer / ours:.2f}{TIMES})" if ours > 0 and peer > 0 else ""
    return f"{number(ours, digits)} / {number(peer, digits)}{gain}"


def table(title: str, heads: Iterable[str], rows: dict[str, list[str]]) -> None:
    lines = [[title, *heads]]
    lines += [["---"] * len(lines[0]), *([name, *cells] for name, cells in rows.items())]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n", flush=True)
