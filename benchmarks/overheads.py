"""What planning and the audit cost, on the workload where kernels hide nothing."""

import math
import statistics

import contenders
import measure
from workloads import WORKLOADS

from relight.replay import audit

RUN = 1000  # steps


def times(layers, steps):
    workload = WORKLOADS["host"]._replace(layers=layers)
    model = workload.model()
    step = contenders.with_relight(model, workload.batch(model), budget=layers * 40_000)
    return [measure.seconds(step) for _ in range(steps)]


def main():
    warm = WORKLOADS["host"].model()
    contenders.plain(warm, WORKLOADS["host"].batch(warm))()
    seconds = dict(enumerate(times(16, 70), 1))
    usual = statistics.median(each for step, each in seconds.items() if not audit.is_due(step))
    audited = statistics.median(seconds[step] for step in (4, 8, 16, 32, 64))
    audits = math.floor(math.log2(RUN)) + 1
    print(f"The first step, with all planning, takes {seconds[1] - audited:.2f} s more.")
    print(f"An audited step takes {audited / usual:.2f} times as long as another.")
    print(f"Audits cost {audits * (audited / usual - 1) / RUN:.2%} of a run of {RUN} steps.")
    print(
        f"With ten times the layers, a step takes {min(times(160, 7)) / usual:.1f} times as long."
    )


if __name__ == "__main__":
    main()
