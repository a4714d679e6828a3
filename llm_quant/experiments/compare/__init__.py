"""Judge finished runs against a baseline. See docs/compare.md. The modules inside are internal."""

from llm_quant.experiments.compare.comparison import Comparison, compare
from llm_quant.experiments.compare.formats import to_csv, to_json, to_latex, to_markdown
from llm_quant.experiments.compare.intervals import Gap, paired_gap
from llm_quant.experiments.compare.results import Result

__all__ = [
    "Comparison",
    "Gap",
    "Result",
    "compare",
    "draw_plots",
    "paired_gap",
    "to_csv",
    "to_html",
    "to_json",
    "to_latex",
    "to_markdown",
]


def draw_plots(comparison: Comparison) -> dict[str, str]:
    """Return each plot's SVG text by its name in docs/compare.md. One with nothing to show is left out."""
    from llm_quant.experiments.compare import plots  # Matplotlib takes longer to load than a comparison

    return plots.draw_plots(comparison)


def to_html(comparison: Comparison) -> str:
    """Return one page with the table and the plots, which needs no script and no network."""
    from llm_quant.experiments.compare import report

    return report.to_html(comparison)
