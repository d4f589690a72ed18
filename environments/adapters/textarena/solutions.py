"""Winning moves for a new game. They are found by looking at its secret, or at what its generator will bring."""

from collections.abc import Callable, Iterator
from copy import deepcopy

from environments.adapters.textarena.game import Game
from environments.episodes import Judgement, Reply
from runs.protocol.vocabulary import Outcome

DIRECTIONS = ("[up]", "[down]", "[left]", "[right]")
SEARCH_WIDTH = 6
LONGEST_SEARCH = 40


def winning_moves(name: str, game: Game) -> list[str]:
    """Empty when no way to win is known."""
    return SOLVERS[name](game) if name in SOLVERS else []


def _search(game: Game, position: str, promise: Callable[[Game], float]) -> list[str]:
    """A beam search over the four directions. `position` is the part of the game's state that a move changes."""
    lines: list[tuple[Game, list[str]]] = [(game, [])]
    seen = {str(game.state[position])}
    for _ in range(LONGEST_SEARCH):
        longer = []
        for before, moves in lines:
            for direction in DIRECTIONS:
                after = deepcopy(before)
                response = after.step(Reply(direction))
                if isinstance(response, Judgement):
                    if response.outcome is Outcome.PASSED:
                        return [*moves, direction]
                elif (reached := str(after.state[position])) not in seen:
                    seen.add(reached)
                    longer.append((after, [*moves, direction]))
        lines = sorted(longer, key=lambda line: -promise(line[0]))[:SEARCH_WIDTH]
    return []


def _nearness_to_goal(game: Game) -> float:
    return -sum(abs(here - goal) for here, goal in zip(game.state["player_pos"], game.state["goal_pos"], strict=True))


def _halving(game: Game) -> list[str]:
    low, high, target = game.env.min_number, game.env.max_number, game.state["game_number"]
    guesses = [(low + high) // 2]
    while (last := guesses[-1]) != target:
        low, high = (last + 1, high) if last < target else (low, last - 1)
        guesses.append((low + high) // 2)
    return [f"[{guess}]" for guess in guesses[-game.env.max_turns :]]


def _sudoku(game: Game) -> list[str]:
    empty = [(row, column) for row in range(9) for column in range(9) if not game.state["board"][row][column]]
    return [f"[{row + 1} {column + 1} {game.env.full_grid[row][column]}]" for row, column in empty]


def _hanoi(disks: int, source: str, target: str, spare: str) -> Iterator[str]:
    if disks:
        yield from _hanoi(disks - 1, source, spare, target)
        yield f"[{source} {target}]"
        yield from _hanoi(disks - 1, spare, target, source)


SOLVERS: dict[str, Callable[[Game], list[str]]] = {
    "2048": lambda game: _search(game, "board", lambda line: line.state["score"]),
    "frozen-lake": lambda game: _search(game, "player_pos", _nearness_to_goal),
    "guess-the-number": _halving,
    "hangman": lambda game: [f"[{game.state['target_word']}]"],
    "mastermind": lambda game: [f"[{' '.join(map(str, game.state['secret_code']))}]"],
    "sudoku": _sudoku,
    "tower-of-hanoi": lambda game: list(_hanoi(game.env.num_disks, "A", "C", "B")),
    "wordle": lambda game: [f"[{game.state['secret_word']}]"],
}
