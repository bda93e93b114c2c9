"""Sequences of token ids."""

Ids = tuple[int, ...]


def shared_length(first: Ids, second: Ids) -> int:
    """The length of the common prefix of two sequences. This is quickest where the sequences differ near the end."""
    end, stride = min(len(first), len(second)), 8
    same = end
    while first[:same] != second[:same]:
        same, stride = max(0, same - stride), stride * 4
    while same < end and first[same] == second[same]:
        same += 1
    return same
