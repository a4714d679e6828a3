"""What a file holds: text, JSON records or a table."""
