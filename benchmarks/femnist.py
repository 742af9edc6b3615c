"""A whole run at FEMNIST's size, on made-up rows: `python femnist.py [ROUNDS [CLIENTS]]`.

It has 3,400 clients, a cohort of 100 and W3's model. Two runs of 20 rounds come first, so that a
machine too slow for them all still gives figures. One has a seed, and so draws its noise on the
device. The others draw secret noise on the host, as a run that is to be released does.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import fedbound

from with_fedbound import tables


def main(rounds: int = 1000, clients: int = 3400) -> None:
    with TemporaryDirectory() as folder:
        config = tables("W3", {"clients": clients, "cohort_size": min(100, clients)}, Path(folder))
        runs = (min(20, rounds), "seeded"), (min(20, rounds), "secret"), (rounds, "secret")
        for length, noise in dict.fromkeys(runs):
            config["protocol"]["rounds"] = length
            started = time.perf_counter()
            seed = {"seed": 0} if noise == "seeded" else {}
            fedbound.run(config | seed, Path(folder) / f"{noise}-{length}")
            seconds = time.perf_counter() - started
            what = f"{length:,} rounds, {clients:,} clients, {noise} noise"
            print(f"- {what}: {seconds:.1f} s with loading", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
