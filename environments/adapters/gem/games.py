"""What GEM's own environments hide from the model, and the replies that win. Both go by the name of the class."""

from collections.abc import Callable
from typing import Any

# Minesweeper lays its mines at the first move, and 2048 its tiles at every move, so the seed is their secret.
GAME_SECRETS: dict[str, tuple[str, ...]] = {
    "GuessTheNumberEnv": ("game_number",),
    "MastermindEnv": ("game_code",),
    "WordleEnv": ("secret_word",),
    "HangmanEnv": ("secret_word",),
    "MinesweeperEnv": ("seed",),
    "Game2048Env": ("seed",),
}


def _sudoku(env: Any) -> list[Any]:
    cells = ((row, column) for row in range(env.scale) for column in range(env.scale) if not env.board[row][column])
    return [f"{row + 1} {column + 1} {env.full_grid[row][column]}" for row, column in cells]


def _first(answer: Any) -> Any:
    return answer[0] if isinstance(answer, list) else answer


_MOVES: dict[str, Callable[[Any], list[Any]]] = {
    "GuessTheNumberEnv": lambda env: [env.game_number],
    "MastermindEnv": lambda env: [" ".join(map(str, env.game_code))],
    "SudokuEnv": _sudoku,
    "MathEnv": lambda env: [_first(env.answer)],
    "ReasoningGymEnv": lambda env: [env.data["answer"]] if env.data["answer"] else [],
}


def winning_replies(env: Any) -> list[str]:
    """For an environment that has just been reset. Empty when no way to pass is known."""
    moves = _MOVES.get(type(env).__name__)
    return [f"\\boxed{{{move}}}" for move in moves(env)] if moves else []
