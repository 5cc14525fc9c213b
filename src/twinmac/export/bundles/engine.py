"""The bundles of the GEMM core and the GEMV cores."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.export.bundles.bundle import top_name, write_bundle
from twinmac.export.bundles.matmul import Matmul
from twinmac.export.bundles.testbench import Stream, StreamTest, pack, split
from twinmac.rtl.standalone import NEVER_STALLS, AxiStreamEngine, axi_streams, job_layout
from twinmac.spec.config import LOGIC_MHZ, GemmConfig, GemvConfig
from twinmac.spec.isa import MatmulFlags, Output
from twinmac.spec.layout import BLOCK, LANES, LINE_BYTES

EngineConfig = GemmConfig | GemvConfig


def _by_block(values: NDArray[Any]) -> NDArray[Any]:
    """`[rows, channels]` as an engine gives them: `[beats, LANES]`."""
    return values.reshape(len(values), -1, BLOCK).transpose(1, 0, 2).reshape(-1, LANES)


def _transfers(
    config: EngineConfig, post_process: bool, matmul: Matmul
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each transfer of a matmul, with the name of its stream."""
    rows, blocks, groups = matmul.shape
    fields = vars(matmul) | {"rows": rows, "blocks": blocks, "tiles": groups}
    layout = job_layout(post_process)
    yield "job", (pack([fields[n] for n, _ in layout], [field.width for _, field in layout]),)
    for line in split(matmul.tiles(), LINE_BYTES):
        yield "weights", (line,)
    gemm = isinstance(config, GemmConfig)
    ports, passes = (config.arrays, config.passes_per_tile) if gemm else (1, 1)
    for _, group, _, row in np.ndindex(blocks, groups, passes, rows):
        word = int.from_bytes(matmul.activations[row, group].tobytes(), "little")
        yield f"activations{row % ports}", (word, int(matmul.exponents[row, group]))

    results = matmul.results() if post_process else matmul.sums()
    word_bits = axi_streams(config, post_process)["m_axis_results"]["tdata"]
    words = split(_by_block(results).tobytes(), word_bits // 8)
    for index, word in enumerate(words, 1):
        yield "results", (word, index == len(words))
    if post_process:
        tables = matmul.channel_scales, matmul.biases, matmul.token_scales[:, None]
        scales, biases, tokens = (_by_block(table) for table in np.broadcast_arrays(*tables))
        for beat in np.hstack([scales, biases, tokens[:, :1]]):
            yield "constants", (int.from_bytes(beat.tobytes(), "little"),)
        if matmul.flags & MatmulFlags.findemax:
            for largest in (_by_block(matmul.scaled()) & 0x7FFF).max(axis=1):
                yield "largest", (largest,)


def engine_test(
    config: EngineConfig, matmuls: Sequence[Matmul], post_process: bool = False
) -> StreamTest:
    """`matmuls`, one after another, through an `AxiStreamEngine`."""
    transfers = [each for matmul in matmuls for each in _transfers(config, post_process, matmul)]
    sources, sinks = [], []
    for port, pins in axi_streams(config, post_process).items():
        direction, _, name = port.split("_")
        stream = Stream(
            name,
            {f"{port}_{pin}": bits for pin, bits in pins.items()},
            [values for stream_name, values in transfers if stream_name == name],
            valid=f"{port}_tvalid",
            ready=None if port in NEVER_STALLS else f"{port}_tready",
        )
        (sources if direction == "s" else sinks).append(stream)
    return StreamTest(sources, sinks, clock="aclk", reset="aresetn")


def _matmuls(config: EngineConfig) -> list[Matmul]:
    """Every output format and both ways of sharing the GEMV cores, in a few hundred clocks."""
    all_flags = MatmulFlags.w_scale | MatmulFlags.a_scale | MatmulFlags.bias | MatmulFlags.findemax
    requant = {"requant_shift": 6, "requant_s": 2867, "requant_r": 700_001}
    return [
        Matmul.random(0, 1, 2, 2, flags=all_flags, output=Output.BF16),
        Matmul.random(
            1, 5, 1, 1, flags=all_flags, output=Output.INT8, head_parallel=True, **requant
        ),
        Matmul.random(2, 2, 1, 2, output=Output.RAW, cores=2),
    ]


def write_engine(
    config: EngineConfig,
    folder: Path,
    name: str = "",
    post_process: bool = False,
    clock_mhz: float = LOGIC_MHZ,
) -> str:
    top = top_name("gemm" if isinstance(config, GemmConfig) else "gemv", name)
    summary = ", ".join(f"{key} {value}" for key, value in asdict(config).items())
    summary += f", {config.macs_per_clock} MACs a clock" + post_process * ", with the post-process"
    test = engine_test(config, _matmuls(config), post_process)
    block = AxiStreamEngine(config, post_process)
    return write_bundle(block, top, folder, summary, test, "aclk", clock_mhz)
