"""Measures what each row format does to bfloat16 tokens, by dispatching and decoding them on one rank."""

import argparse
import math
from typing import get_args

import torch
from torch import Tensor

import hmoe_torch as hmoe

FREEDOM = 3  # of Student's t: the heaviest tails, in whole degrees, that still have a variance


def relative_error(tokens: Tensor, row_format: hmoe.RowFormat) -> float:
    """The root mean square of the error, over that of the tokens."""
    count, hidden = tokens.shape
    dispatcher = hmoe.Dispatcher(experts=1, top_k=1, hidden=hidden, max_tokens=count, dtype=tokens.dtype)
    plan = dispatcher.plan(torch.zeros(count, 1, dtype=torch.int32), torch.ones(count, 1))
    rows = hmoe.dispatch(plan, hmoe.quantize(tokens, row_format))
    exact = tokens.double()
    return float((dispatcher.decode(rows, torch.float32) - exact).norm() / exact.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.rows, options.hidden) < 1:
        parser.error("--rows and --hidden must be at least 1")

    torch.manual_seed(options.seed)
    shape = (options.rows, options.hidden)
    samples = torch.randn(shape), torch.distributions.StudentT(FREEDOM).sample(shape)
    print("| format | Gaussian: error | signal to noise | heavy-tailed: error | signal to noise |")
    print("|---|---|---|---|---|")
    for row_format in get_args(hmoe.RowFormat):
        errors = [relative_error(sample.bfloat16(), row_format) for sample in samples]
        cells = [f"{error:.2%} | {-20 * math.log10(error) if error else math.inf:.1f} dB" for error in errors]
        print(f"| `{row_format}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
