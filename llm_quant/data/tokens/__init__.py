"""From documents to token ids, and the files that store them."""
