"""The versions of DATA_RULES. A stored run keeps the one that it began with, and so its tokens.

1. A folder is one stream, and its last hundredth validates.
2. Clutter is left out, splits are found by name, and the default validation text is spread out.
3. Documents get their start token, sheets and separators are understood, and validation text is cut from
   the training text.
"""

RULES = 3
