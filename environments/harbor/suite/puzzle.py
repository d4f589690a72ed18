"""What a family of the suite draws from, and what it gives back."""

from dataclasses import dataclass, field
from functools import cached_property
from random import Random

_NAMES = """
album archive atlas backup batch board book budget cache card cart catalog chart class client code contacts copy data
diary draft drawer entry events export fleet folder form games garden goals guests guide habits history ideas index
input items jobs journal labels ledger letter library links list manual map meals members memo menu music names news
notes orders output pages paper parts people photos places plan poem posts prices queue quotes recipe record report
results roster routes rules sales sample scores script shelf songs staff stock story summary survey table tasks team
tickets tips tools topics travel trips users videos visits votes words work
"""
_WORDS = """
acorn amber anchor apple arrow badge bamboo basket beach bear bell berry bird blue boat bread brick bridge brush butter
cabin cake camel candle castle cedar chair cherry cloud clover coffee copper coral corn cotton crane cream crown deer
desert dragon drum eagle earth falcon feather fern field fire fish flame flower forest fox frost garlic ginger glass
gold grape grass green harbor hill honey horse iron island ivory jade kite lake lamp leaf lemon lion mango maple marble
meadow melon milk mint moon moss mouse night oak ocean olive onion orange owl panda peach pearl pepper piano pine plum
pond rabbit rain raven rice river rock rose salt sand shell silk silver snow spring star stone storm sugar sun tiger
tower train tree valley violet water whale wheat willow wind wolf
"""
NAMES, WORDS = _NAMES.split(), _WORDS.split()


class Draw:
    """Draw all that the instruction says before using `data`, which follows from it.

    So one instruction is one task, and no held-out task has a twin in training with other data.
    """

    def __init__(self, seed: str) -> None:
        self._random = Random(seed)
        self._drawn: list[object] = []

    def name(self) -> str:
        return self._fresh(NAMES)

    def file(self, ending: str = "txt") -> str:
        return f"{self.name()}.{ending}"

    def word(self) -> str:
        return self._fresh(WORDS)

    def number(self, low: int, high: int) -> int:
        self._drawn.append(number := self._random.randint(low, high))
        return number

    @cached_property
    def data(self) -> Random:
        return Random(repr(self._drawn))

    def words(self, least: int, most: int) -> list[str]:
        """Distinct, and none that the instruction names."""
        return self.data.sample([word for word in WORDS if word not in self._drawn], self.data.randint(least, most))

    def _fresh(self, choices: list[str]) -> str:
        self._drawn.append(choice := self._random.choice([each for each in choices if each not in self._drawn]))
        return choice


@dataclass(frozen=True)
class Puzzle:
    """Files are given as their lines. Whatever `after` does not name must stay as it was."""

    instruction: str
    command: str
    before: dict[str, list[str]] = field(default_factory=dict)
    # None for a file that must be gone.
    after: dict[str, list[str] | None] = field(default_factory=dict)
