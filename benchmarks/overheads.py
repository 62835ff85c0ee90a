"""What warming up and the caches cost, on the workload where kernels hide nothing."""

import gc
import random
import statistics
import tracemalloc
from functools import partial

import contenders
import measure
from race import Race
from workloads import WORKLOADS

WARM_UP, STEPS, NEW_LENGTHS = 8, 64, 1500


def stepper(layers, longest):
    """In a sixth of the memory of plain training."""
    workload = WORKLOADS["host"]._replace(layers=layers, tokens=longest)
    race = Race(workload, [longest])
    budget = race.start("plain", contenders.plain).peak // 6
    return partial(race.step, contenders.with_relight(race.owner, workload.autocast, budget))


def print_times():
    step, lengths = stepper(32, 96), random.Random(0).sample(range(24, 97), STEPS)
    seconds = [measure.seconds(partial(step, length)) for length in lengths]
    usual = statistics.median(seconds[WARM_UP:])
    extra = sum(seconds[:WARM_UP]) - WARM_UP * usual
    print(f"A step of 32 layers takes {usual:.2f} s.")
    print(f"The first {WARM_UP} take {extra:.1f} s more in all.")


def print_memory():
    step = stepper(4, NEW_LENGTHS + 8)
    tracemalloc.start()
    for length in random.Random(0).sample(range(8, NEW_LENGTHS + 8), NEW_LENGTHS):
        step(length)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0] / measure.MIB
    print(f"After {NEW_LENGTHS} new lengths, Python holds {held:.1f} MiB more.")


if __name__ == "__main__":
    print_times()
    print_memory()
