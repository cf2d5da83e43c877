"""Keeps a command's threads within the processors that it may use."""

import os

VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS"


def bound_threads() -> None:
    """torch counts the host's cores, and under a container's quota its threads then stall."""
    if any(os.environ.get(name) for name in VARIABLES):
        return
    from joblib import cpu_count  # heeds the quota of cgroup v1 and v2, and the affinity

    if (allowed := cpu_count()) >= (os.cpu_count() or 1):
        return
    import torch
    from threadpoolctl import threadpool_limits

    if allowed < torch.get_num_threads():
        torch.set_num_threads(allowed)
        threadpool_limits(allowed)  # numpy's BLAS
        os.environ["OMP_NUM_THREADS"] = str(allowed)  # libraries that load later, and children
