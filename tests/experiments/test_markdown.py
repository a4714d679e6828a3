import pytest

from llm_quant.experiments.markdown import print_table, table_lines


def test_text_is_aligned_left_and_figures_right():
    lines = table_lines(["run", "seeds", "note"], [("bf16", 3, "")], text_columns=(0, 2))
    assert list(lines) == ["| run | seeds | note |", "|---|--:|---|", "| bf16 | 3 |  |"]


def test_rows_are_printed_before_a_later_one_fails(capsys):
    with pytest.raises(ZeroDivisionError):
        print_table(["n", "1 / n"], ([n, 1 / n] for n in (2, 0)))
    assert capsys.readouterr().out == "| n | 1 / n |\n|---|--:|\n| 2 | 0.5 |\n"
