"""When the weights are checked."""

FIRST_TURNS = 4
SHORTEST_PERIOD = 8
PERIOD = 64  # turns, once their number has doubled up to this

_changes = 0


def is_due(turn: int) -> bool:
    """Of training calls or an optimizer's steps, counted from 1."""
    return turn <= FIRST_TURNS or turn % PERIOD == 0 or turn.bit_count() == 1


def is_due_in_turn(call: int, layer: int) -> bool:
    """After its first call a layer takes turns with the others, so that no decoding step pays for all."""
    period = min(max(1 << call.bit_length() - 1, SHORTEST_PERIOD), PERIOD)
    return call == 1 or (call + layer) % period == 0


def expect_new_weights() -> None:
    """Every layer checks in its next call. A rank may do this alone."""
    global _changes
    _changes += 1


def changes_so_far() -> int:
    return _changes
