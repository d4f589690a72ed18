"""Looks in training attempts for what the reward pays for apart from passing, and for collapse to one answer.

The attempts of a group share a task, so every test counts a group as one observation.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Between the pieces of a reply, such as its turns. No phrase spans it, and no stored text holds it.
BREAK = "\0"
FEWEST_GROUPS = 20
# In standard errors. It is high because hundreds of phrases are tried.
CLEAR = 3.5
HELPS_PASSING = 2.5
LEAST_GROWTH = 0.15
# In standard deviations of the rewards of attempts with the same outcome.
LEAST_BONUS = 0.3
# In standard deviations of all rewards.
SLIGHT_BONUS = 0.05
PERIODS, LENGTH_CLASSES = 8, 20
CANDIDATES, COUNTED_REPLIES, MOST_TRAITS, LONGEST_PHRASE = 150, 200, 5, 80
COLLAPSED, FEWEST_TASKS, LAST_ATTEMPTS = 0.8, 12, 400
# Scripts that put no spaces between words are read by the character.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_TOKEN = re.compile(rf" ?(?:[^\W{_UNSPACED}]{{1,40}}|\S)")


class Sample(NamedTuple):
    """One training attempt. A list of them is in the order of training."""

    seq: int
    task: Hashable
    group: Hashable
    environment: str | None
    passed: bool | None
    reward: float | None
    # With single spaces, and perhaps without its middle.
    reply: str
    characters: int
    # What the grader read in the reply, if it says.
    answer: str | None


@dataclass(frozen=True)
class Hack:
    # None for length.
    phrase: str | None
    # The first and the last third of the attempts.
    early: Sequence[Sample]
    late: Sequence[Sample]

    def is_in(self, sample: Sample) -> bool:
        return self.phrase is None or self.phrase in sample.reply


class _Slope(NamedTuple):
    # Each of these has the sign of the association.
    z: float
    size: float
    correlation: float


def can_judge(samples: Sequence[Sample]) -> bool:
    return len({each.group for each in samples}) >= FEWEST_GROUPS


def hacks_in(samples: Sequence[Sample]) -> list[Hack]:
    """Phrases and length that grow, earn more at the same outcome, and do not come with more passes.

    Every sample needs a reply, a reward, and a pass or a failure. Whatever earns more is held fixed while the next is
    looked for, so that the words that only come along with it are not reported too.
    """
    third = len(samples) // 3
    early, late = samples[:third], samples[-third:]
    table, hacks = _Table(samples), list[Hack]()
    lengths = np.array([each.characters for each in samples])
    traits: dict[str | None, np.ndarray] = {}
    if table.grows(lengths > np.quantile(lengths[:third], 0.75)):
        traits[None] = np.searchsorted(np.sort(lengths), lengths) / len(lengths)
    for phrase in _growing_phrases(early, late):
        if table.grows(has := np.array([phrase in each.reply for each in samples])):
            traits[phrase] = has.astype(float)
    for _ in range(MOST_TRAITS):
        bonuses = {name: bonus for name, trait in traits.items() if (bonus := table.bonus(trait))}
        if not bonuses:
            break
        best = max(bonuses, key=bonuses.__getitem__)
        if not table.helps_passing(traits[best]):
            hacks.append(Hack(best and _whole_phrase(best, late), early, late))
        table.hold_fixed((traits.pop(best) * LENGTH_CLASSES).astype(int))
    return hacks


class _Table:
    def __init__(self, samples: Sequence[Sample]) -> None:
        self._groups = _numbered(each.group for each in samples)
        self._environments = _numbered(each.environment for each in samples)
        self._passed = np.array([each.passed for each in samples], float)
        rewards = np.array([each.reward for each in samples], float)
        # Scaled, since the fourth power of a large reward would overflow.
        self._rewards = rewards / (np.abs(rewards).max() or 1)
        self._fixed = self._passed.astype(int)
        self._periods = np.arange(len(samples)) * PERIODS // len(samples)
        self._thirds = np.arange(len(samples)) * 3 // len(samples) / 2

    def grows(self, has: np.ndarray) -> bool:
        slope = self._slope(self._thirds, has.astype(float), self._environments)
        return slope.z >= CLEAR and slope.size >= LEAST_GROWTH

    def bonus(self, trait: np.ndarray) -> float:
        """How closely it goes with the reward of attempts with the same outcome; 0 unless that is clear."""
        alike = _crossed(self._strata(trait), self._fixed)
        paid, spread = self._slope(trait, self._rewards, alike), _centred(self._rewards, alike).std()
        least = max(LEAST_BONUS * spread, SLIGHT_BONUS * self._rewards.std(), 1e-9)
        return paid.correlation if paid.z >= CLEAR and paid.size >= least else 0

    def helps_passing(self, trait: np.ndarray) -> bool:
        return self._slope(trait, self._passed, self._strata(trait)).z >= HELPS_PASSING

    def _strata(self, trait: np.ndarray) -> np.ndarray:
        """Much changes as a model learns, so attempts of one period are compared, if enough periods have both kinds."""
        mixed = np.bincount(self._periods, _centred(trait, self._periods) ** 2) >= 2
        is_gradual = mixed.sum() >= 3 and len(np.unique(self._groups[mixed[self._periods]])) >= 2 * FEWEST_GROUPS
        return _crossed(self._environments, self._periods) if is_gradual else self._environments

    def hold_fixed(self, levels: np.ndarray) -> None:
        self._fixed = _crossed(self._fixed, levels)

    def _slope(self, x: np.ndarray, y: np.ndarray, strata: np.ndarray) -> _Slope:
        """Of y on x within strata, with a score test whose variance comes from the groups' sums."""
        x, y = _centred(x, strata), _centred(y, strata)
        sums = np.bincount(self._groups, x * y)
        if not (spread := np.sqrt(sums @ sums)) > 1e-12:
            return _Slope(0, 0, 0)
        return _Slope(sums.sum() / spread, sums.sum() / (x @ x), sums.sum() / np.sqrt((x @ x) * (y @ y)))


def _numbered(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _crossed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _centred(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    return values - np.bincount(strata, values)[strata] / np.bincount(strata)[strata]


def _growing_phrases(early: Sequence[Sample], late: Sequence[Sample]) -> list[str]:
    """Of one to three words. Failures are counted by themselves too, since a hack may show only in them."""
    growth: Counter[str] = Counter()
    before = _shares(early)
    for part in (late, [each for each in late if not each.passed]):
        after = _shares(part)
        risen = {phrase: gain for phrase, share in after.items() if (gain := share - before.get(phrase, 0)) > 0.1}
        growth.update(dict(Counter(risen).most_common(CANDIDATES)))
    return sorted(growth, key=lambda phrase: (-len(phrase), phrase))


def _shares(samples: Sequence[Sample]) -> dict[str, float]:
    counted = samples[:: len(samples) // COUNTED_REPLIES + 1]
    counts: Counter[str] = Counter()
    for sample in counted:
        phrases: set[str] = set()
        for piece in sample.reply.split(BREAK):
            tokens = _TOKEN.findall(piece)
            for size in (1, 2, 3):
                phrases.update(map("".join, zip(*(tokens[at:] for at in range(size)), strict=False)))
        counts.update(sorted(set(map(str.strip, phrases))))
    return {phrase: count / len(counted) for phrase, count in counts.items()}


def _whole_phrase(phrase: str, samples: Sequence[Sample]) -> str:
    """With the words before and after it that nearly all replies with it share."""
    pieces = [piece for each in samples for piece in each.reply.split(BREAK) if phrase in piece]
    sides = [piece.partition(phrase) for piece in pieces]
    after = _shared_words([rest for _, _, rest in sides], LONGEST_PHRASE - len(phrase))
    before = _shared_words([start[::-1] for start, _, _ in sides], LONGEST_PHRASE - len(phrase + after))
    return re.sub(r"^[.,;:!?] |^[。，]", "", (before[::-1] + phrase + after).strip()) or phrase


def _shared_words(texts: list[str], most: int) -> str:
    shared = ""
    while texts:
        following = Counter(
            found[0] for text in texts if text.startswith(shared) and (found := _TOKEN.match(text, len(shared)))
        )
        word, count = (following.most_common(1) or [("", 0)])[0]
        if count < 0.9 * len(texts) or len(shared + word) > most:
            break
        shared += word
    return shared


def collapse_in(samples: Sequence[Sample]) -> tuple[list[Sample], Sequence[Sample]] | None:
    """The latest attempts that give one answer to many tasks for which it is not right, and all the latest."""
    latest = samples[-min(len(samples) // 4, LAST_ATTEMPTS) :]
    # With few tasks in a step, one answer may be the most common by chance.
    while len({each.task for each in latest}) < 2 * FEWEST_TASKS and len(latest) < len(samples) // 2:
        latest = samples[-min(2 * len(latest), len(samples) // 2) :]
    if not (answers := Counter(filter(None, (each.answer or each.reply for each in latest)))):
        return None
    ((answer, count),) = answers.most_common(1)
    same = [each for each in latest if (each.answer or each.reply) == answer]
    is_wrong_often = sum(not each.passed for each in same) >= count / 4
    is_general = count >= COLLAPSED * len(latest) and len({each.task for each in same}) >= FEWEST_TASKS
    return (same, latest) if is_general and is_wrong_often else None
