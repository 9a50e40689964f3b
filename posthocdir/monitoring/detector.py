"""The drift test: urns, bets and the alarm. Its state is a dict of arrays, which are replaced and never changed."""

from typing import NamedTuple

import numpy as np

from ..runtime.arrays import Arrays
from . import martingales
from .martingales import Bets, Round

NOT_YET = -1
NAMED_SHARE = 0.2  # of the wealth at the alarm; later a channel is named once it would raise the alarm alone
KINDS = {"signal": len(martingales.SHARES), "class": 4}  # the number of bets


class Step(NamedTuple):
    state: Arrays
    ranks: np.ndarray  # the share of the reference under each signal of each row
    named_at: list[int]  # how many rows had been seen when each new move was found


def _uniform(state: Arrays, rows: int, width: int) -> np.ndarray:
    """Draws that depend on each row's number alone, however the stream is cut into batches."""
    bits = np.random.PCG64(int(state["seed"])).advance(int(state["rows"]) * width)
    return np.random.Generator(bits).random((rows, width))


def start(signals: np.ndarray, predicted: np.ndarray, classes: int, seed: int) -> Arrays:
    """From the reference rows. After the score and the entropy, signals are in standard deviations."""
    signals, width = signals.astype(np.float64), signals.shape[1]
    floors = np.where(np.arange(width) < 2, np.median(np.abs(signals), 0) + 1e-30, 1)
    uniform = np.random.default_rng([seed, 1]).random(signals.shape)
    edges, gaps = martingales.open_urns(martingales.dithered(signals, floors, uniform))
    state = {
        "seed": np.array(seed),
        "rows": np.array(0),
        "floors": floors,
        "edges": edges,
        "levels": (gaps.cumsum() - gaps / 2) / gaps.sum(),
        "urns": np.tile(gaps, (width, 1)),
        "class_counts": np.bincount(predicted, minlength=classes),
        "evidence": np.array(1.0),  # the most that the total wealth has been
        "blame": np.zeros(width + classes),  # each channel's share of the wealth at the alarm
        "alarm": np.full(2, NOT_YET),  # rows seen, and the likeliest start
        "moves": np.zeros((0, 3), np.int64),  # channel, direction and likeliest start, as they are found
    }
    for (kind, bets), channels in zip(KINDS.items(), (width, classes), strict=True):
        shape = channels, len(martingales.DIRECTIONS), bets
        fresh = Bets(np.zeros(shape), np.zeros(shape), np.zeros(shape, np.int64))
        state |= {f"{kind}_{name}": value for name, value in fresh._asdict().items()}
    return state


def advance(state: Arrays, signals: np.ndarray, predicted: np.ndarray, rate: float) -> Step:
    """Take at most `MOST_ROWS` rows."""
    (count, width), first, counts = signals.shape, int(state["rows"]), state["class_counts"]
    dither, within, for_classes = np.split(_uniform(state, count, 2 * width + 1), [width, 2 * width], 1)
    bins = martingales.bins_of(martingales.dithered(signals, state["floors"], dither), state["edges"])
    seen = ~np.isnan(signals)
    returns = [
        np.where(
            seen[:, :, None, None],
            martingales.signal_returns(martingales.upper_p_values(bins, state["urns"], within)),
            1,
        ),
        martingales.class_returns(martingales.class_p_values(predicted, counts, for_classes)),
    ]
    rounds = [
        martingales.play(Bets(*(state[f"{kind}_{name}"] for name in Bets._fields)), gains, first)
        for kind, gains in zip(KINDS, returns, strict=True)
    ]
    shares = martingales.stakes(width, len(counts)) * np.concatenate([played.wealth.mean(3) for played in rounds], 1)
    evidence = shares.sum((1, 2)) + martingales.waiting(first + 1 + np.arange(count))
    changes = {
        "rows": np.array(first + count),
        "urns": state["urns"] + bins.sum(0),
        "class_counts": counts + np.bincount(predicted, minlength=len(counts)),
        "evidence": np.array(max(state["evidence"], evidence.max())),
    }
    for kind, played in zip(KINDS, rounds, strict=True):
        changes |= {f"{kind}_{name}": value for name, value in played.bets()._asdict().items()}
    findings, named_at = _findings(state, rounds, shares, evidence >= 1 / rate, rate)
    return Step(state | changes | findings, np.where(seen, bins @ state["levels"], np.nan), named_at)


def _findings(
    state: Arrays, rounds: list[Round], shares: np.ndarray, over: np.ndarray, rate: float
) -> tuple[Arrays, list[int]]:
    """The alarm, the channels to name, and when. `shares` is the wealth by row, channel and direction."""
    if not over.any():
        return {}, []
    moves, named = state["moves"].tolist(), shares >= 1 / rate
    raised = state["alarm"][0] == NOT_YET
    if raised:
        row = int(over.argmax())
        named[row] |= shares[row] >= min(NAMED_SHARE * shares[row].sum(), shares[row].max())
    named[:, state["moves"][:, 0]] = False
    width, found = rounds[0].wealth.shape[1], []
    for channel in np.flatnonzero(named.any((0, 2))).tolist():
        at = int(named[:, channel].any(1).argmax())
        found.append((at, -shares[at, channel].max(), channel, int(shares[at, channel].argmax())))
    for at, _, channel, direction in sorted(found):
        played, index = (rounds[0], channel) if channel < width else (rounds[1], channel - width)
        moves.append([channel, direction, played.likeliest_start(at, index, direction)])
    changes = {"moves": np.array(moves)}
    if raised:
        changes["alarm"] = np.array([state["rows"] + row + 1, moves[0][2]])
        changes["blame"] = shares[row].sum(1) / shares[row].sum()
    return changes, sorted(int(state["rows"]) + at + 1 for at, *_ in found)
