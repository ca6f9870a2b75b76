"""One DeepSeek-V3.2 attention layer's decode step: write both caches, select tokens, attend to them.

On a GPU the step is captured in one CUDA graph and replayed as the sequences grow. The CPU runs it
eagerly. Random numbers stand in for the model's projections.
"""

import argparse
import sys
import time

import torch

import foveal
from foveal import reference

ROW, INDEX_HEADS, INDEX_DIM, TOP, PAGE = 576, 64, 128, 2048, 64
SCALE = 192**-0.5  # Of the heads before their expansion was absorbed into the query.


class Layer:
    """The caches, and the input buffers that a graph reads."""

    def __init__(self, prompt_lengths, capacity, heads):
        requests, pages = len(prompt_lengths), -(-capacity // PAGE)
        self.page_table = torch.randperm(requests * pages).int().view(requests, pages)
        self.latent_cache = torch.zeros(requests * pages, PAGE, 656, dtype=torch.uint8)
        self.index_cache = torch.zeros(requests * pages, PAGE, 132, dtype=torch.uint8)
        self.lengths = torch.tensor(prompt_lengths, dtype=torch.int32)

        self.q = torch.empty(requests, 1, heads, ROW, dtype=torch.bfloat16)
        self.index_q = torch.empty(requests, 1, INDEX_HEADS, INDEX_DIM, dtype=torch.bfloat16)
        self.index_weights = torch.empty(requests, 1, INDEX_HEADS)
        self.new_latents = torch.empty(requests, ROW, dtype=torch.bfloat16)
        self.new_index_keys = torch.empty(requests, INDEX_DIM, dtype=torch.bfloat16)

        positions = torch.arange(max(prompt_lengths)).expand(requests, -1)
        slots = self.slots_of(positions)[positions < self.lengths[:, None]]
        self.write(
            slots, torch.randn(len(slots), ROW).bfloat16(), torch.randn(len(slots), INDEX_DIM).bfloat16()
        )

    def slots_of(self, positions):
        return self.page_table.gather(1, positions.long() // PAGE) * PAGE + positions % PAGE

    def write(self, slots, latents, index_keys):
        foveal.write_cache(self.latent_cache, latents, slots, kv_format="v32_fp8")
        foveal.write_cache(self.index_cache, index_keys, slots, kv_format="index_fp8")

    def draw_inputs(self):
        for buffer in (self.q, self.index_q, self.index_weights, self.new_latents, self.new_index_keys):
            buffer.normal_()

    def index_arguments(self):
        return {
            "q": self.index_q.to(torch.float8_e4m3fn),
            "k": self.index_cache,
            "weights": self.index_weights,
            "page_table": self.page_table,
            "seqlens_k": self.lengths,
            "kv_format": "index_fp8",
        }

    def step(self):
        """Nothing here reads a length on the host, so one graph serves every length."""
        self.write(self.slots_of(self.lengths[:, None])[:, 0], self.new_latents, self.new_index_keys)
        self.lengths += 1
        slots = foveal.select_tokens(**self.index_arguments(), count=TOP)
        return slots, foveal.sparse_attention(
            self.q, self.latent_cache, slots, scale=SCALE, kv_format="v32_fp8"
        )


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


def check(layer, slots, result):
    """Rounding may swap keys whose scores are nearly tied for the last place."""
    chosen = reference.select_tokens(**layer.index_arguments(), count=TOP)
    pairs = zip(slots.flatten(0, 1).tolist(), chosen[:, 0].tolist(), strict=True)
    swapped = max(len(set(right) - set(own)) for own, right in pairs)
    expected = reference.sparse_attention(
        layer.q, layer.latent_cache, slots, scale=SCALE, kv_format="v32_fp8"
    )
    accuracy = reference.accuracy(result, expected)
    print(f"The last step: {swapped} of a request's {TOP} keys differ from the reference's; {accuracy}")
    return accuracy.ok and swapped <= 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--prompts", type=int, nargs="+", default=[100, 2040, 3000, 8000], help="their lengths"
    )
    parser.add_argument("--heads", type=int, default=128)
    parser.add_argument("--steps", type=int, default=32)
    options = parser.parse_args()

    torch.manual_seed(0)
    with torch.device(options.device):
        layer = Layer(options.prompts, max(options.prompts) + options.steps + 1, options.heads)
    layer.draw_inputs()
    layer.step()  # PyTorch loads its kernels on their first use, outside a capture.
    step = captured(layer.step) if layer.q.is_cuda else layer.step

    start = time.perf_counter()
    for _ in range(options.steps):
        layer.draw_inputs()
        slots, result = step()
    lengths = layer.lengths.tolist()  # Waits for the device.
    micros = (time.perf_counter() - start) / options.steps * 1e6
    print(f"{options.steps} steps on {options.device}, {micros:,.0f} µs each; lengths {lengths}")
    return 0 if check(layer, slots, result) else 1


if __name__ == "__main__":
    sys.exit(main())
