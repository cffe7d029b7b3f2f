"""What the engine must reach on an H100 with Ouro-1.4B's shape. The shares of the floor hold for other cards too."""

from loopserve.bench.setup import Row

_SHARES_OF_FLOOR: dict[object, float] = {
    ("short", 1): 0.60,
    ("short", 16): 0.66,
    ("short", 32): 0.72,
    ("short", 64): 0.74,
    ("short", 128): 0.77,
    ("long", 32): 0.80,
    ("long", 64): 0.83,
    ("context", 1): 0.70,
}


def with_target(suite: str, row: Row) -> Row:
    """The row, with its target in a column after the figure that it is for."""
    match suite:
        case "throughput":
            share = _SHARES_OF_FLOOR.get((row["workload"], row["concurrency"]))
            return _insert(row, "share_of_floor", "share_at_least", share)
        case "sharing":
            return _insert(row, "speed_up", "at_least", 1.15 if row["enable_prefix_caching"] == "True" else None)
        case "stand-in":
            return _insert(row, "full_depth_speed_up", "at_least", 1.0)
        case "sampling":
            return _insert(row, "share_added_to_time", "share_at_most", 0.05)
        case "speculation":
            alone = (row["share_arranged"], row["concurrency"]) == (0.85, 1)
            return _insert(row, "speed_up", "at_least", 1.5 if alone else 0.97)
        case "idle":
            return _insert(row, "share_idle", "share_at_most", 0.02)
        case "start":
            return _insert(row, "first_token_s", "at_most_s", 15.0)
    return row


def _insert(row: Row, after: str, name: str, target: float | None) -> Row:
    cells = list(row.items())
    cells.insert(list(row).index(after) + 1, (name, target))
    return dict(cells)
