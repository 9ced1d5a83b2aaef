"""Import time, and each command's startup time."""

import subprocess
import sys
import time

from benchmarks.speed.measure import Check, register_measurement

COMMANDS = ["demo", "doctor", "size", "audit", "simulate", "playground", "watch"]
ATTEMPT_COUNT = 5


def time_import(statement):
    script = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def time_command(*arguments):
    started_at = time.perf_counter()
    subprocess.check_output([sys.executable, "-m", "poolwarden", *arguments])
    return time.perf_counter() - started_at


def check_duration(subject, limit, measure, *arguments):
    best = min(measure(*arguments) for _ in range(ATTEMPT_COUNT))
    return Check(subject, f"under {limit * 1000:.0f} ms", f"{best * 1000:.1f} ms", best < limit)


@register_measurement("Startup")
def measure_startup(environment):
    for statement in ["import poolwarden", "from poolwarden import Pool"]:
        yield check_duration(f"`{statement}`", 0.03, time_import, statement)
    for words in [[], *([command] for command in COMMANDS)]:
        command = " ".join(["poolwarden", *words, "--help"])
        yield check_duration(f"`{command}`", 0.2, time_command, *words, "--help")
