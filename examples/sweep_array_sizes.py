"""What a smaller or larger array does to a model's rates: a table, and `array_sizes.svg`.

`python examples/sweep_array_sizes.py [MODEL]` reads only the model's config.json, and needs
matplotlib. The board has 1,248 DSPs, so the last two sizes would need a larger FPGA.
"""

import sys

from matplotlib.figure import Figure

import twinmac
from twinmac.spec.config import GemmConfig, Hardware

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
sizes = [(8, 16, 1), (16, 16, 1), (16, 32, 1), (32, 32, 1), (32, 32, 2), (32, 32, 4)]

dsps, prefill, decode = [], [], []
print("array           DSPs   prefill   decode   (tokens/s, cycle model, 300 MHz design target)")
for width, height, arrays in sizes:
    hardware = Hardware(gemm=GemmConfig(width=width, height=height, arrays=arrays))
    figures = twinmac.estimate(name, hardware, prompt_tokens=256, new_tokens=8)
    dsps.append(width * height * arrays)
    prefill.append(figures["prefill"]["tokens_per_s"])
    decode.append(figures["decode"]["tokens_per_s"])
    print(f"{arrays} × {width:2} × {height:2} {dsps[-1]:8,} {prefill[-1]:9,.0f} {decode[-1]:8,.0f}")

figure = Figure(figsize=(6.4, 4), layout="constrained")
axes = figure.subplots()
axes.loglog(dsps, prefill, "o-", label="prefill of 256 tokens")
axes.loglog(dsps, decode, "o-", label="decode")
axes.set_xticks(dsps, [f"{count:,}" for count in dsps])
axes.set_xticks([], minor=True)
axes.set(xlabel="DSPs in the array", ylabel="tokens/s (cycle model, 300 MHz design target)")
axes.legend()
figure.savefig("array_sizes.svg")
