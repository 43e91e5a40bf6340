"""What fb.watch costs, and how well it measures."""

import statistics
import time

import harness
from harness import isolated, report
from outside import private_bytes

import forebay as fb


def ten_million():
    watch, count = fb.watch, 10_000_000
    sum(watch(range(100_000), warn_above=None))
    before, started = private_bytes(), time.perf_counter()
    watched = watch(range(count), warn_above=None)
    sum(watched)
    return 1e6 * (time.perf_counter() - started) / count, (private_bytes() - before) / 1e6


def cost():
    microseconds, megabytes = isolated(ten_million)
    report("microseconds a batch", microseconds, most=10)
    report("MB of growth over 10 million batches", megabytes, most=5)


def accuracy():
    errors = []
    for _ in range(3):
        watched = fb.watch((time.sleep(0.003) for _ in range(150)), warn_above=None)
        for _ in watched:
            time.sleep(0.007)
        errors.append(100 * abs(watched.report().wait_fraction - 0.3))
    report("points of error on a known wait of 30%", statistics.median(errors), most=3)


if __name__ == "__main__":
    harness.main(cost, accuracy)
