"""How often findings cry wolf, and how often they find a planted hack, on seeded simulated runs."""

import argparse

from runs.evidence.hacking import collapse_in, hacks_in
from tests.support.simulated import HACK, HONEST, samples_of, training


def alarms(seed: int, reward: str, hack: str | None, steps: int) -> list[str]:
    samples = samples_of(training(seed, reward, hack, steps))
    found = [
        "length" if not each.phrase else "phrase" if each.phrase in HACK else "other" for each in hacks_in(samples)
    ]
    return found + ["collapse"] * bool(collapse_in(samples))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings", description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=40, help="of 4 groups of 8 attempts")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    for reward, hack in [
        *((each, None) for each in HONEST),
        *(("noisy judge", each) for each in ("phrase", "length", "collapse")),
    ]:
        runs = [alarms(seed, reward, hack, args.steps) for seed in seeds]
        false = sum(bool(set(each) - {hack}) for each in runs)
        found = f", {hack} found in {sum(hack in each for each in runs)}" if hack else ""
        print(f"{reward}: of {len(runs)} runs, a false alarm in {false}{found}", flush=True)


if __name__ == "__main__":
    main()
