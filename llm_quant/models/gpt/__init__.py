"""Our GPT."""
