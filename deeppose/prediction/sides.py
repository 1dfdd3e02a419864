"""Keeping left and right consistent along each track, by Viterbi decoding.

In each frame, each pair of left and right joints is either kept or swapped. A sequence of these
states has two costs: the motion that it implies, and the time for which it contradicts the network.
Sides that jump across the body are therefore corrected to the network's majority. In a real turn
they pass each other, where following the network implies no extra motion.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from deeppose.data.records import Poses, Record
from deeppose.geometry import compute_distance
from deeppose.prediction.smoothing import MAX_GAP_SECONDS, read_keypoints, replace_keypoints
from deeppose.skeleton import Skeleton

LOOKAHEAD_FRAMES = 300  # where the whole video is available; it bounds the memory used
SWAP_COST_PER_SECOND = 2.0  # of contradicting the network about one pair, at confidence 1
SPLIT_COST_RATIO = 2  # to that cost, of swapping only one of two pairs that a limb joins
# A joint's expected displacement, in lengths of the box's longer side, and in those per second.
POSITION_NOISE, TYPICAL_SPEED = 0.03, 0.5
COLLAPSE_RATIO = 0.3  # of a pair's separation to its previous one: both joints are on one side
FORBIDDEN_COST = 1e3
MAX_CHAIN_PAIRS = 6  # a chain has 2**pairs states
FACE_PAIRS = np.array([[1, 2], [3, 4]])  # in a record's "face": the eyes and the ears

Pairs = Int[np.ndarray, "pairs 2"]  # joint indices


class PairChain(NamedTuple):
    """Flip pairs that limbs connect, such as those from the wrists to the ankles."""

    pairs: Pairs
    links: Int[np.ndarray, "links 2"]  # the rows of `pairs` that each limb joins


class _ChainDecoder:
    """The cheapest sequence that ends in each state, for one chain of pairs of one track."""

    def __init__(self, chain: PairChain, record: Record) -> None:
        pairs = chain.pairs
        self._pairs, self._time = pairs, record["time"]
        self._states = np.arange(2 ** len(pairs))[:, None] >> np.arange(len(pairs)) & 1  # 1 swaps
        self._changes = (self._states[:, None] ^ self._states).astype(float)
        self._split_counts = np.ptp(self._states[:, chain.links], axis=2).sum(axis=1)
        self._costs = np.zeros(len(self._states))
        self._paths = np.arange(len(self._states))[:, None]  # a state for each pending record
        # Each pair's last keypoints that had not collapsed, with the latest record's sides.
        self._reference = read_keypoints(record)[pairs]
        self._reference_times = np.full((len(pairs), 1), float(self._time))
        self._velocities = np.zeros((len(pairs), 2, 2))

    def add_record(self, record: Record) -> None:
        keypoints, time = read_keypoints(record)[self._pairs], record["time"]
        change_costs = self._compute_change_costs(keypoints, time, max(record["bbox"][2:]))
        # A collapsed pair fits both sides equally, and would let them swap at no cost.
        is_collapsed = _compute_separation(keypoints) < COLLAPSE_RATIO * _compute_separation(
            self._reference
        )
        is_changed = change_costs < 0
        change_costs[is_collapsed] = FORBIDDEN_COST * np.where(is_changed, -1, 1)[is_collapsed]
        duration = (time - self._time) / 2  # for each of the two records: the trapezoidal rule
        previous_costs = self._costs + duration * self._compute_state_costs(self._reference)
        costs = previous_costs + self._changes @ change_costs  # (states, previous states)
        self._costs = costs.min(axis=1) - costs.min()
        self._costs += duration * self._compute_state_costs(keypoints)
        self._paths = np.c_[self._paths[costs.argmin(axis=1)], np.arange(len(costs))]

        for array in (self._reference, self._velocities):
            array[is_changed] = array[is_changed, ::-1]
        rows, ages = ~is_collapsed, np.maximum(time - self._reference_times, 1e-6)
        self._velocities[rows] = ((keypoints - self._reference)[..., :2] / ages[..., None])[rows]
        self._reference[rows], self._reference_times[rows], self._time = keypoints[rows], time, time

    def pop_swapped_pairs(self) -> Pairs:
        """Return the pairs to swap in the oldest pending record."""
        state, self._paths = self._paths[self._costs.argmin(), 0], self._paths[:, 1:]
        return self._pairs[self._states[state] == 1]

    def _compute_change_costs(
        self, keypoints: Float[np.ndarray, "pairs 2 3"], time: float, box_length: float
    ) -> Float[np.ndarray, " pairs"]:
        """Return the extra cost of the motion if the sides differ from those of the reference."""
        ages, points = time - self._reference_times, self._reference[..., :2]
        # A joint may stop or keep its velocity. Without the latter, a fast turn would be a swap.
        expected = np.stack([points, points + self._velocities * ages[..., None]])
        candidates = np.stack([keypoints[..., :2], keypoints[:, ::-1, :2]])
        distances = compute_distance(candidates[:, None], expected).min(axis=1)
        # The Cauchy loss limits the effect of a joint that is simply misplaced.
        scales = box_length * (POSITION_NOISE + TYPICAL_SPEED * ages)
        same_costs, changed_costs = np.log1p((distances / scales) ** 2).sum(axis=-1)
        confidence = np.maximum(keypoints[..., 2], self._reference[..., 2]).min(axis=1)
        return confidence * (changed_costs - same_costs)

    def _compute_state_costs(
        self, keypoints: Float[np.ndarray, "pairs 2 3"]
    ) -> Float[np.ndarray, " states"]:
        """Return each state's cost per second of contradicting the network's `keypoints`."""
        confidence = keypoints[..., 2].mean(axis=1)
        split_costs = SPLIT_COST_RATIO * self._split_counts * confidence.mean()
        return SWAP_COST_PER_SECOND * (self._states @ confidence + split_costs)


def correct_sides(
    frames: Iterable[Poses], skeleton: Skeleton, lookahead: int = LOOKAHEAD_FRAMES
) -> Iterator[Poses]:
    """Yield one video's `frames`, each after reading `lookahead` more. With 0, it is causal."""
    chains = find_pair_chains(skeleton)
    face_chain = PairChain(len(skeleton) + FACE_PAIRS, np.array([[0, 1]]))
    tracks: dict[int, tuple[float, list[_ChainDecoder]]] = {}  # the last time, and the decoders
    pending_frames = deque[tuple[Poses, list[list[_ChainDecoder]]]]()

    def pop_frame() -> Poses:
        poses, decoders = pending_frames.popleft()
        pairs = (
            [pair for item in items for pair in item.pop_swapped_pairs()] for items in decoders
        )
        return poses._replace(records=list(map(_swap_pairs, poses.records, pairs)))

    for frame in frames:
        time = frame.time or 0
        tracks = {key: item for key, item in tracks.items() if time - item[0] < MAX_GAP_SECONDS}
        for record in frame.records:
            if record["track"] in tracks:
                for decoder in (decoders := tracks[record["track"]][1]):
                    decoder.add_record(record)
            else:
                track_chains = [*chains, face_chain] if "face" in record else chains
                decoders = [_ChainDecoder(chain, record) for chain in track_chains]
            tracks[record["track"]] = time, decoders
        pending_frames.append((frame, [tracks[record["track"]][1] for record in frame.records]))
        if len(pending_frames) > lookahead:
            yield pop_frame()
    while pending_frames:
        yield pop_frame()


def match_sides(
    joints: Float[np.ndarray, "joints columns"], reference: np.ndarray, skeleton: Skeleton
) -> Float[np.ndarray, "joints columns"]:
    """Swap each pair of rows (x, y, ...) of `joints` that is then nearer to `reference`."""
    flip_indices = skeleton.flip_indices
    candidates = np.stack([joints[:, :2], joints[flip_indices, :2]])
    distances = compute_distance(candidates, reference[:, :2])
    kept_distances, swapped_distances = distances + distances[:, flip_indices]
    return np.where((swapped_distances < kept_distances)[:, None], joints[flip_indices], joints)


def find_pair_chains(skeleton: Skeleton) -> list[PairChain]:
    """Group the flip pairs of `skeleton` into chains of at most MAX_CHAIN_PAIRS."""
    pairs = np.array([*map(skeleton.get_joint_indices, skeleton.flip_pairs)], int).reshape(-1, 2)
    labels, is_linked = np.arange(len(pairs)), np.zeros((len(pairs), len(pairs)), bool)
    for limb in skeleton.limbs:
        ends = skeleton.get_joint_indices(limb.start + limb.end)
        rows = np.flatnonzero(np.isin(pairs, ends).any(axis=1))
        is_joined = np.isin(labels, labels[rows])
        if len(rows) == 2 and is_joined.sum() <= MAX_CHAIN_PAIRS:
            labels[is_joined], is_linked[tuple(rows)] = labels[rows[0]], True
    masks = (labels == label for label in np.unique(labels))
    return [PairChain(pairs[mask], np.argwhere(is_linked[mask][:, mask])) for mask in masks]


def _compute_separation(keypoints: Float[np.ndarray, "pairs 2 3"]) -> Float[np.ndarray, " pairs"]:
    return compute_distance(keypoints[:, 0, :2], keypoints[:, 1, :2])


def _swap_pairs(record: Record, pairs: list[np.ndarray]) -> Record:
    """Swap the joints of each of `pairs` in `record`, and in each of its "stages"."""
    if not pairs:
        return record
    keypoints, present = read_keypoints(record), np.array(record["present"])
    for array in (keypoints, present):
        for pair in (pair for pair in pairs if pair.max() < len(array)):  # not the face's
            array[pair] = array[pair[::-1]]
    record = Record(replace_keypoints(record, keypoints), present=present.tolist())
    if "stages" in record:
        record["stages"] = [_swap_pairs(Record(stage), pairs) for stage in record["stages"]]
    return record
