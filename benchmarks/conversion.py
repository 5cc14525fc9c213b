"""How long a conversion takes: alone, beside a busy core, and in an earlier release.

    git worktree add ../release 1d30118
    python -m benchmarks.conversion MODEL --against ../release/src

Each begins without a converted model in its cache. What Numba compiles once is compiled before.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.random_checkpoint import write_checkpoint

ROOT = Path(__file__).parents[1]


def convert(model: str, source: Path, folder: Path) -> tuple[float, float, float]:
    """The wall time and the processor time in seconds, and the peak memory in MB."""
    own = {"PYTHONPATH": str(source), "TWINMAC_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "twinmac.cli", "convert", model, "-o", str(folder / "model")]
    started_s = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | own, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed with {source}")
    return time.perf_counter() - started_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description="How long a conversion takes.")
    parser.add_argument("model")
    parser.add_argument("--against", type=Path, help="the src folder of another release")
    options = parser.parse_args()

    def show(name: str, source: Path, folder: Path) -> None:
        wall_s, processor_s, peak_mb = convert(options.model, source, folder)
        print(f"| {name} | {wall_s:.0f} | {processor_s:.0f} | {peak_mb:,.0f} |", flush=True)

    print("| | Seconds | Of the processor | Peak MB |\n|---|--:|--:|--:|")
    for source in filter(None, (options.against, ROOT / "src")):
        with TemporaryDirectory() as name:
            convert(str(write_checkpoint(Path(name, "toy"))), source, folder := Path(name))
            show(str(source), source, folder)
            if source != options.against:
                with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                    try:
                        show("with a core busy", source, folder)
                    finally:
                        busy.kill()


if __name__ == "__main__":
    main()
