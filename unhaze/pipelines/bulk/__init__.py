"""Dehazing a whole directory or bucket on Ray Data, with a ledger row for every object.

`run.run_bulk` is the entry point. It takes the destination's `lock`. A `source` lists the objects, the `plan`
selects those that the `ledger` lacks, and `stream` passes them through the `coordinator` to each `worker`.
"""
