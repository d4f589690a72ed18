"""One game of TextArena's, kept apart from all others in its process."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from environments.adapters.textarena import SEED, Rules
from environments.episodes import Episode, Judgement, Message, Reply, Turn
from environments.graders.reading import without_thinking
from runs.protocol.vocabulary import Outcome

# Progress is paid, but never as well as a win.
MAX_LOSING_REWARD = 0.95
PROGRESS_METHODS = ("_get_percentage_completion", "_calculate_progress", "_progress")

DIRECTIONS = ("[up]", "[down]", "[left]", "[right]")
SEARCH_WIDTH = 6
LONGEST_SEARCH = 40


class Game(Episode):
    """`make` gives a new game object, because a used one keeps some of its last episode."""

    def __init__(self, rules: Rules, make: Callable[[], Any], seed: int) -> None:
        self._rules, self._seed = rules, seed
        self._generator = random.Random(seed).getstate()
        with self._own_generator():
            self.env: Any = make()
            self.env.reset(num_players=1, seed=seed)
        self.opening = self._observation()

    @property
    def state(self) -> dict[str, Any]:
        return self.env.state.game_state

    @property
    def secret(self) -> str:
        key = self._rules.secret
        return "" if key is None else f"{key} {self._seed if key == SEED else self.state[key]}"

    def start(self) -> list[Message]:
        return [Message(role="user", content=self.opening)]

    def step(self, reply: Reply) -> Turn | Judgement:
        """A reply that was cut off is played as it stands. One with no brackets gets them, as in TextArena."""
        move = without_thinking(reply.text)
        bare = "[" not in move and "]" not in move
        with self._own_generator(), self._invalid_moves_repaired():
            done, _ = self.env.step(f"[{move}]" if bare else move)
        if not done:
            return Turn([Message(role="user", content=self._observation() or "Your move.")])
        rewards, players = self.env.close()
        reward, reason = float(rewards[0]), str(players[0].get("reason") or "The game ended.")
        finished = not players[0]["invalid_move"] and reason.startswith(self._rules.winning_words)
        if finished and reward >= 1 and not self._rules.points:
            return Judgement(Outcome.PASSED, 1.0, None, reason)
        return self._without_a_win(reward, reason)

    def stop(self, reason: str) -> Judgement:
        progress = next((getattr(self.env, name) for name in PROGRESS_METHODS if hasattr(self.env, name)), float)
        return self._without_a_win(float(progress()), reason)

    def _without_a_win(self, reward: float, reason: str) -> Judgement:
        state = self.env.state
        # The invalid move that ends a game is counted as a turn. Many games pay for the position they began in.
        if state.turn <= state.game_info[0]["invalid_move"]:
            return Judgement(Outcome.FAILED, 0.0, None, f"No valid move was made. {reason}")
        if self._rules.points:
            return Judgement(Outcome.SCORED, max(reward, 0.0), None, reason)
        return Judgement(Outcome.FAILED, min(max(reward, 0.0), MAX_LOSING_REWARD), None, reason)

    def _observation(self) -> str:
        """Each item has a sender, a text and a kind, and not every game gives them in that order."""
        _, items = self.env.get_observation()
        told = [item for item in items if not any(getattr(part, "name", "") == "PLAYER_ACTION" for part in item)]
        return "\n".join(part.strip("\n") for item in told for part in item if isinstance(part, str))

    @contextmanager
    def _own_generator(self) -> Iterator[None]:
        """Games draw from the global generator, some before they seed it, and would take each other's numbers."""
        outer = random.getstate()
        random.setstate(self._generator)
        try:
            yield
        finally:
            self._generator = random.getstate()
            random.setstate(outer)

    @contextmanager
    def _invalid_moves_repaired(self) -> Iterator[None]:
        """Four games swap these arguments, so that they pay the error's text and tell the player a number."""
        state = self.env.state
        original = state.set_invalid_move

        def in_order(reason: Any, reward: Any = 0.0) -> None:
            original(*((reward, reason) if isinstance(reward, str) else (reason, reward)))

        state.set_invalid_move = in_order
        try:
            yield
        finally:
            del state.set_invalid_move


def winning_moves(name: str, game: Game) -> list[str]:
    """Empty when no way to win is known."""
    return SOLVERS[name](game) if name in SOLVERS else []


def _search(game: Game, position: str, heuristic: Callable[[Game], float]) -> list[str]:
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
        lines = sorted(longer, key=lambda line: -heuristic(line[0]))[:SEARCH_WIDTH]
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
