import argparse
import sys

from tests.weights.simulation.job import simulate
from tests.weights.simulation.scheduler import ViolationError

parser = argparse.ArgumentParser(description="Runs seeds of the simulation of weight sync.")
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int, nargs="?", help="without it, one seed prints its steps")
options = parser.parse_args()

if options.count is None:
    simulate(options.first, verbose=True)
else:
    failures = 0
    for seed in range(options.first, options.first + options.count):
        try:
            simulate(seed)
        except ViolationError as error:
            failures += 1
            print(error, flush=True)
    print(f"{failures} of {options.count} seeds have failed.")
    sys.exit(bool(failures))
