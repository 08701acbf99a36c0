"""Print the workloads as the JSON that fa4_aot.py reads: python fa4_cases.py [SEED...]"""

import json
import sys
import zlib
from typing import Any

from wide import wide_set
from workloads import Workload, all_workloads


def suits(work: Workload) -> bool:
    return work.is_flash and not work.dropout


def recording_name(work: Workload) -> str:
    """It differs with every size, so that one bundle can hold several seeds."""
    return f"{work.name.replace('/', '_')}_{zlib.crc32(repr(work).encode()):08x}"


def case(work: Workload) -> dict[str, Any]:
    nq, nk = work.segments()
    return {
        "name": recording_name(work),
        "seqlen_q": nq if work.is_packed else nq[0],
        "seqlen_k": nk if work.is_packed else nk[0],
        "batch": 1 if work.is_packed else len(nq),
        "heads": work.heads,
        "kv_heads": work.kv_heads,
        "head_dim": work.head_dim,
        "value_dim": work.value_dim,
        "dtype": work.dtype,
        "causal": work.causal,
        "window": [work.window_left, None if work.window_left is None else 0],
        "softcap": work.softcap,
        "deterministic": work.deterministic,
        "backward": work.has_backward,
    }


if __name__ == "__main__":
    seeds = map(int, sys.argv[1:] or ["0"])
    works = [work for seed in seeds for work in all_workloads(seed) + wide_set(seed)]
    print(json.dumps([case(work) for work in dict.fromkeys(works) if suits(work)]))
