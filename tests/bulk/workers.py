"""Workers that inject the faults which no photo causes reliably."""

import ctypes
import json
import os
import signal
import time

import ray
import torch

from unhaze.media.result import FileResult
from unhaze.pipelines.bulk import worker


class FaultInjectingWorker(worker.Worker):
    """An image's key selects its fault."""

    def _dehaze_file(self, target):
        if "crash" in target.key:
            (self._ledger.metadata_directory / f"crashes/{os.getpid()}").write(b"")
            os.kill(os.getpid(), signal.SIGKILL)
        if "hang" in target.key:
            with self._compute_slots:
                time.sleep(3600)
        if "freeze" in target.key:
            ctypes.PyDLL(None).sleep(3600)  # holds the GIL
        if "bug" in target.key:
            return FileResult.from_error(
                torch.OutOfMemoryError("CUDA out of memory.\nSee the documentation.")
            )
        return super()._dehaze_file(target)


class ShortGraceWorker(FaultInjectingWorker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        worker._WATCHDOG_GRACE_SECONDS = 2


class ResourceReportingWorker(worker.Worker):
    """Writes the resources that Ray assigned to it, and the device that it asks for."""

    def __init__(self, config, plan, coordinator):
        super().__init__(config, plan, coordinator)
        resources = ray.get_runtime_context().get_assigned_resources()
        report = {"resources": resources, "device": self._select_device(plan)}
        (self._ledger.metadata_directory / f"resources/{os.getpid()}").write(json.dumps(report).encode())
