"""How much longer a compiled step of GPT-2 small takes under a recipe than in bf16.

python benchmarks/emulation.py [RECIPE]... [--steps N] [--set KEY=VALUE]...

Each recipe takes turns with bf16, one step at a time.
"""

import argparse
import statistics

from contenders import warmed_up
from speed import speed_up

from llm_quant.cli.arguments import add_overrides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=["nvfp4"], metavar="RECIPE")
    parser.add_argument("--steps", type=int, default=6)
    add_overrides(parser)
    arguments = parser.parse_args()
    with warmed_up("ours bf16", 0.0, overrides=arguments.overrides) as plain:
        print(f"bf16 is {'native' if plain.state['native'] else 'emulated'} here.")
        for name in arguments.recipes:
            with warmed_up(
                "ours bf16", 0.0, overrides=[*arguments.overrides, f"quantization={name}"]
            ) as other:
                base, own = zip(*((plain.step(), other.step()) for _ in range(arguments.steps)), strict=True)
            seconds = f"{statistics.median(own):.3f} s against {statistics.median(base):.3f} s"
            print(f"{name}: {speed_up(list(base), list(own))}, {seconds}", flush=True)


if __name__ == "__main__":
    main()
