"""Counts what the CUDA kernels execute for a row on an H100, and checks that against budgets."""

import argparse
import re
import shutil
from pathlib import Path
from subprocess import CalledProcessError

from gpu_budget import report
from gpu_budget.cases import BUCKETS, CASES
from gpu_budget.compiler import compile_kernels, find_kernel
from gpu_budget.host import Host
from gpu_budget.interpreter.sass import InterpreterError
from gpu_budget.measure import measure
from gpu_budget.rules import FEWER_BUCKETS, violations


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="the cases to run, by name")
    parser.add_argument("--budgeted", action="store_true", help="skip the cases without a budget")
    parser.add_argument("--profile", action="store_true", help="print the counts by source line")
    parser.add_argument("--listing", action="store_true", help="print them by instruction")
    parser.add_argument(
        "--checkout", type=Path, default=Path(__file__).parents[2], help="whose csrc/ to compile"
    )
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    cases = [
        x for x in CASES if re.search(options.only, x.name) and (x.budget or not options.budgeted)
    ]
    if not cases:
        parser.error(f"no case matches; they are: {'; '.join(case.name for case in CASES)}")

    if missing := [tool for tool in ("nvcc", "nvdisasm") if not shutil.which(tool)]:
        parser.error(f"{' and '.join(missing)} must be on the PATH; see docs/gpu.md")

    keys = [(case.quantity, case.backward) for case in cases]
    try:
        host = Host(compile_kernels(checkout, {key: find_kernel(checkout, *key) for key in keys}))
    except CalledProcessError as error:  # the tool has printed why
        return error.returncode

    print(report.HEADER)
    failures = 0
    for case in cases:
        try:
            full, shorter = (measure(host, case, n) for n in (BUCKETS, FEWER_BUCKETS))
        except InterpreterError as error:
            print(f"{case.name}\n    FAILS: {error}", flush=True)
            failures += 1
            continue
        print(report.table_row(case, full), flush=True)
        broken = list(violations(case, full, shorter))
        for violation in broken:
            print(f"    FAILS: {violation}", flush=True)
        failures += bool(broken)
        if options.profile:
            print(*report.profile(full), sep="\n")
        if options.listing:
            print(*report.listing(full), sep="\n")
    print(f"{len(cases) - failures} of {len(cases)} cases pass")
    return int(failures > 0)
