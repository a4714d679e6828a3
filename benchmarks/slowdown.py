"""How much longer a compiled step of GPT-2 small takes with some settings than in plain bf16.

python benchmarks/slowdown.py "KEY=VALUE [KEY=VALUE]..."... [--steps N] [--set KEY=VALUE]...

Each variant takes turns with bf16, one step at a time. `--set` applies to both.
"""

import argparse
import statistics

from contenders import warmed_up
from speed import speed_up

from llm_quant.cli.arguments import add_overrides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="+", metavar="SETTINGS")
    parser.add_argument("--steps", type=int, default=6)
    add_overrides(parser)
    arguments = parser.parse_args()
    with warmed_up("ours bf16", 0.0, overrides=arguments.overrides) as plain:
        print(f"bf16 is {'native' if plain.state['native'] else 'emulated'} here.")
        for variant in arguments.variants:
            with warmed_up("ours bf16", 0.0, overrides=[*arguments.overrides, *variant.split()]) as other:
                base, own = zip(*((plain.step(), other.step()) for _ in range(arguments.steps)), strict=True)
            seconds = f"{statistics.median(own):.3f} s against {statistics.median(base):.3f} s"
            print(f"{variant}: {speed_up(list(base), list(own))}, {seconds}", flush=True)


if __name__ == "__main__":
    main()
