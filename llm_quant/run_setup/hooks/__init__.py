"""The hooks that only `llm-quant train` has. Those for any trainer are in `logging_hooks`."""
