"""Trains `ppo-self-play` on PettingZoo's board games, and plays its policies against players that are written here.

    python -m benchmarks games --games tictactoe connect_four --seeds 0 1 2 --output benchmarks/results/games.jsonl

A policy plays through `load_policy`, and takes each seat in half of the games. Every opponent draws its move from all
those that it rates best. `perfect` searches to the end of the game. `look-ahead` searches two moves, its own and the
reply, and `look-ahead-4` four.
"""

import functools
import importlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import stampede
from benchmarks.result_file import ResultFile, parser_for


class Board:
    """The rules on bit sets of cells, for the side to move (`own`) and the `other`."""

    def __init__(self, module: str, rows: int, columns: int, run: int, falls: bool, depths: dict[str, int]) -> None:
        self.module, self.rows, self.columns, self.falls, self.depths = module, rows, columns, falls, depths
        starts = itertools.product(range(rows), range(columns), [(0, 1), (1, 0), (1, 1), (1, -1)])
        lines = ([(r + i * down, c + i * right) for i in range(run)] for r, c, (down, right) in starts)
        inside = (line for line in lines if all(r < rows and 0 <= c < columns for r, c in line))
        masks = [sum(1 << r * columns + c for r, c in line) for line in inside]
        self.lines = [[mask for mask in masks if mask >> cell & 1] for cell in range(rows * columns)]
        self.values = functools.lru_cache(1 << 18)(self._values)

    def cells(self, taken: int) -> dict[int, int]:
        """The cell that each allowed action fills. A falling piece takes the lowest, which is the last."""
        free = (cell for cell in range(self.rows * self.columns) if not taken >> cell & 1)
        return {cell % self.columns if self.falls else cell: cell for cell in free}

    def _values(self, own: int, other: int, depth: int) -> dict[int, int]:
        """1 for each action that wins within `depth` moves, -1 for one that loses, and else 0."""
        values = {}
        for action, cell in self.cells(own | other).items():
            after = own | 1 << cell
            if any(after & line == line for line in self.lines[cell]):
                values[action] = 1
            else:
                values[action] = -max(self.values(other, after, depth - 1).values(), default=0) if depth > 1 else 0
        return values

    def move(self, planes: np.ndarray, depth: int, rng: random.Random) -> int:
        own, other = (sum(1 << int(cell) for cell in np.flatnonzero(planes[..., side])) for side in (0, 1))
        values = self.values(own, other, depth) if depth else dict.fromkeys(self.cells(own | other), 0)
        return rng.choice([action for action, value in values.items() if value == max(values.values())])


GAMES = {
    "tictactoe": Board("pettingzoo.classic.tictactoe_v3", 3, 3, 3, False, {"random": 0, "perfect": 9}),
    "connect_four": Board(
        "pettingzoo.classic.connect_four_v3", 6, 7, 4, True, {"random": 0, "look-ahead": 2, "look-ahead-4": 4}
    ),
}


def play(board: Board, player: stampede.TeamPlayer, depth: int, games: int) -> dict[str, float]:
    env, rng, results = importlib.import_module(board.module).raw_env(), random.Random(0), Counter()
    for game in range(games):
        env.reset()
        player.reset()
        seat = env.possible_agents[game % 2]
        for agent in env.agent_iter():
            observation, reward, ended, _, _ = env.last()
            if ended:
                results[reward] += agent == seat
                env.step(None)
            elif agent == seat:
                env.step(player.act({agent: observation})[agent])
            else:
                env.step(board.move(observation["observation"], depth, rng))
    return {name: results[reward] / games for name, reward in (("win", 1), ("draw", 0), ("loss", -1))}


def measure(game: str, settings: str, seed: int, games: int) -> dict:
    board, result = GAMES[game], {"game": game, "variant": settings, "seed": seed, "games": games}
    with tempfile.TemporaryDirectory() as folder:
        words = [f"env.factory={board.module}:env", f"seed={seed}", f"run.dir={folder}", "wandb.mode=disabled"]
        began = time.monotonic()
        command = [sys.executable, "-m", "stampede", "train", "ppo-self-play", *words, *settings.split()]
        if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
            return result | {"failed": (run.stdout + run.stderr)[-3000:]}
        summary = json.loads(Path(folder, "summary.json").read_text())
        result |= {"seconds": round(time.monotonic() - began, 1), "env_steps": summary["env_steps"]}
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        result["ratings"] = [[r["eval/policy_steps"], round(r["eval/rating"])] for r in rows if "eval/rating" in r]
        result["best_steps"] = summary["best"]["env_steps"]
        for which in ["best", "latest"][: 1 + (summary["best"]["updates"] != summary["updates"])]:
            player = stampede.load_policy(folder, which)
            result[which] = {name: play(board, player, depth, games) for name, depth in board.depths.items()}
    return result


def main() -> int:
    parser = parser_for("games", __doc__)
    parser.add_argument("--games", nargs="+", default=list(GAMES), choices=GAMES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--variants", nargs="+", default=[""], help="settings, one string for each variant")
    parser.add_argument("--episodes", type=int, default=1000, help="games against each opponent")
    options = parser.parse_args()
    results, failed = ResultFile(options), False
    torch.set_num_threads(1)
    for seed, game, variant in itertools.product(options.seeds, options.games, options.variants):
        results.add(result := measure(game, variant, seed, options.episodes))
        failed |= "failed" in result
    return int(failed)
