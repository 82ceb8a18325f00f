"""Benchmarks of tensorxfer against other ways to move tensors between two processes.

    python -m pytest benchmarks                 everything
    python -m pytest benchmarks --write-docs    and rewrite the figures in docs/performance.md
    python -m pytest benchmarks -k "(tensorxfer or mpi) and mid and same_host and pass1"
    python -m pytest benchmarks -k via_ --write-docs    only the backends, and only their tables
    python -m pytest benchmarks -k test_weights_        only weight sync

`-k` takes libraries, workloads, settings (same_host, tcp, no_direct, via_ucx, via_nixl) and passes
(pass1, pass2).
"""
