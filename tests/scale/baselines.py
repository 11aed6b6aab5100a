"""The ring and the double binary tree that the plans are compared with, for powers of two."""

from __future__ import annotations

from model import Network, Outcome, replay

# Longer ones have never been the fastest at the sizes that are replayed.
LONGEST_CHUNK = 256 << 10


def ring_bound(network: Network, hosts: int, size: int, laps: int) -> float:
    """No ring is faster, whatever its chunks: it needs its trips, and the time of its bytes."""
    hops = laps * (hosts - 1)
    leaves = hosts // network.leaf_hosts
    crossings = laps * leaves if leaves > 1 else 0
    hop = network.step + network.leaf_trip
    trips = hops * hop + crossings * (network.spine_trip - network.leaf_trip)
    return network.step + max(trips, hop + hops * size / hosts / network.bytes_a_microsecond)


def tree_bound(network: Network, hosts: int, size: int) -> float:
    """No double binary tree is faster, whatever its chunks.

    The highest host with two children takes in twice the buffer, and none of that before a first
    chunk has climbed to it.
    """
    height = hosts.bit_length() - 2
    return height * (network.step + network.leaf_trip) + 2 * size / network.bytes_a_microsecond


def neighbours(hosts: int, host: int) -> tuple[list[int], list[int]]:
    """The parent, if any, and the children in a tree numbered in order, with host 0 on top."""
    if host == 0:
        return [], [hosts // 2]
    span = host & -host
    parent = host - span if host & 2 * span else (host + span) % hosts
    return [parent], [host - span // 2, host + span // 2] if span > 1 else []


def tree_trace(hosts: int, size: int, channels: int, chunks: int) -> str:
    """Each channel carries `chunks`, and odd ones take the mirror image of the tree.

    The way up and the way down run side by side, as if on two channels. Chunks have no header.
    """
    chunk = size // (channels * chunks)
    lines = []
    for channel in range(channels):
        mirror = (hosts - 1) * (channel % 2)
        for host in range(hosts):
            parent, children = neighbours(hosts, host)
            ways = [(children, parent), (parent, children)] if parent else [(children, children)]
            for sources, targets in ways:
                lines.append(f"channel {host ^ mirror} {channel} step {chunks}")
                lines += [f"from {source ^ mirror}" for source in sources]
                lines += [f"to {target ^ mirror} {chunk}" for target in targets]
    return "\n".join(lines)


def best_tree(program: str, network: Network, hosts: int, size: int) -> Outcome:
    """On two channels and on four, doubles the chunks for as long as that is faster."""
    # A coarser tick moves the result by 0.2%, and makes large calls affordable.
    tick = 0.25 if size >= 4 << 20 else 0.05
    outcomes = []
    for channels in (2, 4):
        chunks, best = max(1, size // channels // LONGEST_CHUNK), None
        while True:
            trace = tree_trace(hosts, size, channels, chunks)
            outcome = replay(program, network, hosts, trace, tick)
            if best and outcome.microseconds >= best.microseconds:
                break
            chunks, best = 2 * chunks, outcome
        outcomes.append(best)
    return min(outcomes)
