"""TextArena's single-player games, and what an adapter must know of each."""

from dataclasses import dataclass
from typing import Any

from environments.adapters.base import Adapter

SEED = "seed"


@dataclass(frozen=True)
class Rules:
    # In TextArena's registry. A recipe's settings replace that entry's.
    id: str
    # The key in the game's state that the opening does not show. SEED where it is drawn only during play.
    secret: str | None = None
    # The game pays points and has no win.
    points: bool = False
    # The lengths of its words, if it needs a word list.
    word_lengths: range | None = None
    # How a win's reason begins, where a loss can be paid in full too.
    winning_words: str = ""


GAMES = {
    "2048": Rules("2048-v0", winning_words="Congratulations"),
    "blackjack": Rules("Blackjack-v0", points=True),
    "countdown": Rules("Countdown-v0"),
    "crosswords": Rules("Crosswords-v0"),
    "cryptarithm": Rules("Cryptarithm-v0"),
    "frozen-lake": Rules("FrozenLake-v0"),
    "guess-the-number": Rules("GuessTheNumber-v0", secret="game_number"),
    "hangman": Rules("Hangman-v0", secret="target_word", word_lengths=range(3, 9)),
    "lights-out": Rules("LightsOut-v0"),
    "logic-puzzle": Rules("LogicPuzzle-v0"),
    "mastermind": Rules("Mastermind-v0", secret="secret_code"),
    "minesweeper": Rules("Minesweeper-v0", secret=SEED),
    "peg-jump": Rules("PegJump-v0"),
    "rush-hour": Rules("RushHour-v0"),
    "secretary": Rules("Secretary-v0"),
    "set": Rules("Set-v0", points=True),
    "slitherlink": Rules("Slitherlink-v0"),
    "sokoban": Rules("Sokoban-v0"),
    "sudoku": Rules("Sudoku-v0"),
    "three-card-monte": Rules("ThreeCardMonte-v0"),
    "tower-of-hanoi": Rules("TowerOfHanoi-v0"),
    # It searches all pairs of words for each task, which takes too long with more of them.
    "word-ladder": Rules("WordLadder-v0", word_lengths=range(3, 4)),
    "word-search": Rules("WordSearch-v0", word_lengths=range(3, 8)),
    "wordle": Rules("Wordle-v0", secret="secret_word", word_lengths=range(2, 16)),
}
LEFT_OUT = {
    "bandit": "it never pays the right choice, and pays a worse one more",
    "fifteen-puzzle": "it raises an exception when the puzzle is solved",
    "guess-who": "it calls a hosted language model",
    "klondike": "its source has a syntax error",
    "twenty-questions": "it calls a hosted language model",
    "ultimate-texas-holdem": "its source does not compile on Python 3.11",
}


class TextArenaAdapter(Adapter):
    def problem(self, name: str, settings: dict[str, Any]) -> str | None:
        if name in LEFT_OUT:
            return f"TextArena's {name} is left out: {LEFT_OUT[name]}."
        return None if name in GAMES else f"TextArena has no single-player game {name!r}. It has: {', '.join(GAMES)}."


ADAPTER = TextArenaAdapter(
    name="textarena",
    environment="environments.adapters.textarena.adapter:TextArena",
    libraries=("textarena",),
    judge="environment",
    replies="move",
    shares_defaults=True,
)
