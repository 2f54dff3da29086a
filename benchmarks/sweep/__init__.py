"""Random cases of every matmul, through every interface, beside their peers and the machine's floor."""

import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

from ..all_gather import LOOPBACK, MPIEXEC, results_of
from ..instructions import AVX2_ENVIRONMENT, beyond_avx2
from .cases import draw


def run(seed: int, count: int, only: Container[int] = ()) -> Iterator[dict[str, Any]]:
    groups = defaultdict(list)
    for number, case in enumerate(draw(seed, count)):
        if only and number not in only:
            continue
        ranks = 2 if case.op.is_collective() and not case.all_threads else 1
        groups[case.avx2 and beyond_avx2(), case.all_threads, ranks].append(number)
    for (avx2, all_threads, ranks), numbers in sorted(groups.items()):
        threads = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)) if all_threads else 1)}
        with tempfile.TemporaryDirectory() as folder:
            worker = [sys.executable, "-m", f"{__name__}.worker", folder, str(seed), str(count), json.dumps(numbers)]
            environment = LOOPBACK | threads | (AVX2_ENVIRONMENT if avx2 else {})
            yield from results_of([*MPIEXEC, "-n", str(ranks), *worker], environment)
