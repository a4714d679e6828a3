"""End tokens that are spelt out in a text. They end a document, whichever tokenizer reads it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter

# GPT-2's and Llama 3's. Corpora are published with these between their documents.
SEPARATORS = ("<|endoftext|>", "<|end_of_text|>")

_MOST_SPACES = 16
_LINE_END = rf"(?:[ \t]{{0,{_MOST_SPACES}}}[\r\n])?"


def split_documents(
    chunks: Iterable[str], separators: Sequence[str], own: str | None
) -> Iterator[Iterable[str]]:
    """Yield the documents between the separators, each in chunks. Mere white space there is no document.

    A separator takes the line break after it along, unless it is the tokenizer's `own`, for which the text is
    right as it stands.
    """
    for _, parts in groupby(_numbered(chunks, separators, own), itemgetter(0)):
        yield map(itemgetter(1), parts)


def _numbered(chunks: Iterable[str], separators: Sequence[str], own: str | None) -> Iterator[tuple[int, str]]:
    """Yield the parts of the text, each with the number of its document."""
    number, space, has_text = 0, "", False
    for part in _parts(chunks, separators, own):
        if part is None:
            number, space, has_text = number + 1, "", False
        elif has_text or part.strip():
            yield number, space + part
            space, has_text = "", True
        else:
            space += part
    if not number and not has_text:  # with no separator, it is a document as any other
        yield number, space


def _parts(chunks: Iterable[str], separators: Sequence[str], own: str | None) -> Iterator[str | None]:
    """Yield stretches of text, and None for each separator, though it may span two chunks."""
    pattern = re.compile(
        "|".join(re.escape(each) + ("" if each == own else _LINE_END) for each in separators)
    )
    longest, text = max(map(len, separators)) + _MOST_SPACES + 1, ""
    for chunk in chain(chunks, [None]):
        text += chunk or ""
        # Unless this is the end, a match that starts after `sure` may go on in the next chunk.
        start, sure = 0, len(text) - (0 if chunk is None else longest)
        while (match := pattern.search(text, start)) and match.start() <= sure:
            yield from (text[start : match.start()], None)
            start = match.end()
        yield text[start : max(start, sure)]
        text = text[max(start, sure) :]
