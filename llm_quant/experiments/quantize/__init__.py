"""`llm-quant quantize`: from a trained model and some text to the file that a server reads.

`task` checks the request, with `layers` for the recipes and `text` for the windows. `stages` then rounds,
calibrates and distils, by way of `size` and `distil`, and `report` says what each stage bought.
"""
