"""The one rule for naming and writing results: unhaze replaces only its own, unchanged files."""

from unhaze.outputs.listing import is_earlier_result, list_source_entries
from unhaze.outputs.naming import build_depth_key, build_output_key, is_depth_key
from unhaze.outputs.writer import OutputConflictError, OutputWriter

__all__ = [
    "OutputConflictError",
    "OutputWriter",
    "build_depth_key",
    "build_output_key",
    "is_depth_key",
    "is_earlier_result",
    "list_source_entries",
]
