"""`python -m benchmarks [NAME...]` prints Markdown tables, as they stand in docs/performance.md.

A benchmark is a module in this package with `run_benchmark(quick: bool) -> list[Table]`.
"""

import argparse
import importlib
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from unhaze.threads import count_usable_cores

NAMES = ("dehaze", "python", "startup", "bulk", "rasters", "serve", "training", "paper", "gpu")


def describe_hardware() -> str:
    processor = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{count_usable_cores()} cores of {processor[1] if processor else platform.machine()}"


def replace_section(page: str, section: str) -> str:
    """Replace the heading, method and table that have this section's heading, or else add it at the end."""
    heading = section.partition("\n")[0]
    match = re.search(rf"^{re.escape(heading)}\n\n(.+\n)+(\n(\|.+\n)+)?", page, re.MULTILINE)
    return f"{page[: match.start()]}{section}\n{page[match.end() :]}" if match else f"{page}\n{section}\n"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time unhaze. Needs Linux.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)}; by default, all")
    parser.add_argument("--quick", action="store_true", help="few and small inputs, as a smoke test")
    parser.add_argument("--update", type=Path, metavar="PAGE", help="replace the tables in a Markdown page")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"no benchmark named {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    if options.update and not options.update.is_file():
        parser.error(f"no page at {options.update}")

    for name in options.names or NAMES:
        origin = f"`python -m benchmarks {name}{' --quick' * options.quick}`, on {describe_hardware()}."
        for table in importlib.import_module(f"benchmarks.{name}").run_benchmark(options.quick):
            section = table.format_markdown(origin)
            print(section, end="\n\n", flush=True)
            if page := options.update:
                page.write_text(replace_section(page.read_text("utf-8"), section), "utf-8")


if __name__ == "__main__":
    main()
