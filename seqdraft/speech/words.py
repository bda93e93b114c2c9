"""Word times: the path through the alignment heads' attention, and the words along it."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqdraft.speech.transcript import Word

SMOOTHING = 7  # ticks in the median filter
UNSPACED = ("zh", "ja", "th", "lo", "my", "yue")  # languages in which each whole token is taken for a word
LONGEST = 70  # ticks. A word that seems longer than this, or than twice the usual, has a pause before it


def token_ticks(scores: np.ndarray, opening: int) -> np.ndarray:
    """`scores` [heads, read, ticks] are for an opening, a text and the end token. -> each token's start, and the end"""
    total = np.zeros(scores.shape[1:])
    for head in scores:
        probabilities = np.exp(head - head.max(axis=1, keepdims=True))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        probabilities = (probabilities - probabilities.mean(axis=0)) / np.maximum(probabilities.std(axis=0), 1e-30)
        padded = np.pad(probabilities, ((0, 0), (SMOOTHING // 2,) * 2), "reflect")
        total += np.sort(sliding_window_view(padded, SMOOTHING, axis=1))[..., SMOOTHING // 2]
    return warp(-total[opening - 1 : -1])  # a token is heard where the decoder attends as it reads the previous token


def warp(costs: np.ndarray) -> np.ndarray:
    """Dynamic time warping. [rows, columns] -> where the cheapest path from corner to corner enters each row"""
    rows, columns = costs.shape
    least = np.full((rows + 1, columns + 1), np.inf)
    least[0, 0] = 0
    for row, own in enumerate(costs):
        along = np.cumsum(own)  # with a cumulative sum, the best column at which to enter the row is a running minimum
        least[row + 1, 1:] = along + np.minimum.accumulate(np.minimum(least[row, :-1], least[row, 1:]) + own - along)
    entries, row, column = np.zeros(rows, int), rows, columns
    while row and column:
        entries[row - 1] = column - 1
        _, row, column = min((least[at], *at) for at in ((row - 1, column - 1), (row - 1, column), (row, column - 1)))
    return entries


def words_of(
    tokens: Sequence[tuple[int, float]],
    ticks: np.ndarray,
    decode: Callable[[Sequence[int]], str],
    language: str,
    seconds: Callable[[float], float],
) -> Iterator[Word]:
    """`tokens` are a segment's, each with its log-probability. `ticks` has each one's start, and the last's end."""
    ids = [token for token, _ in tokens]
    words = _grouped(ids, decode, language in UNSPACED)
    lengths = [int(ticks[spoken] - ticks[first]) for first, spoken, _ in words]
    longest = min(LONGEST, 2 * float(np.median([length for length in lengths if length] or [LONGEST])))
    paused = True
    for first, spoken, last in words:
        start, end, text = float(ticks[first]), float(ticks[spoken]), decode(ids[first:last])
        start = max(start, end - longest) if paused and end - start > LONGEST else start
        probability = fmean(math.exp(logprob) for _, logprob in tokens[first:spoken])
        yield Word(seconds(start), seconds(end), text, probability)
        paused = spoken < last


def _grouped(ids: Sequence[int], decode: Callable[[Sequence[int]], str], unspaced: bool) -> list[tuple[int, int, int]]:
    """For each word: its first token, the end of its spoken tokens, and the end of its punctuation."""
    words: list[tuple[int, int, int]] = []
    first, opened = 0, False
    for last in range(1, len(ids) + 1):
        piece = decode(ids[first:last])
        if piece.endswith("\N{REPLACEMENT CHARACTER}") and last < len(ids) and last - first < 4:
            continue  # a token can end within a character
        kinds = {unicodedata.category(character) for character in piece.strip()}
        mark, spaced = all(kind[0] == "P" for kind in kinds), piece[:1].isspace()
        opens = mark and (spaced or kinds <= {"Ps", "Pi"})
        if words and (opened or not (spaced or (unspaced and (opens or not mark)))):
            words[-1] = (words[-1][0], words[-1][1] if mark and not opened else last, last)
        else:
            words.append((first, last, last))
        first, opened = last, opens
    return words
