"""Which files `DATA` names, which of them are the corpus, and the split that each belongs to."""
