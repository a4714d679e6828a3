"""Conversations to token ids, each marked with whether the loss counts it."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from llm_quant.data.chats.messages import TOKEN_ROW, Chat, fields_of, listed, parsed, to_chat, unread_fields
from llm_quant.data.chats.records import read_records
from llm_quant.data.chats.template import ChatTemplate, NoTemplate
from llm_quant.data.prefetch import map_ahead
from llm_quant.data.readers.documents import OnBadRecord, reject
from llm_quant.data.tokens.encode import BATCH_CHARS, MAX_UNBROKEN_CHARS
from llm_quant.data.tokens.marked import mark
from llm_quant.data.tokens.rows import IGNORE_INDEX, check_row_ids, unmasked_span
from llm_quant.data.tokens.tokenizer import Tokenizer
from llm_quant.errors import InputError

Rendered = tuple[str, list[range]]  # a conversation's text, and the characters that count


def encode_chats(
    files: list[Path], tokenizer: Tokenizer, counts: Counter[str], on_bad_record: OnBadRecord | None = None
) -> Iterator[np.ndarray]:
    """Yield each conversation's marked tokens. `counts` gets what the log should mention."""
    template = cache(lambda: ChatTemplate(tokenizer))  # rows of ids need none

    def conversations() -> Iterator[Rendered | np.ndarray]:
        for record in (each for file in files for each in read_records(file, on_bad_record)):
            try:
                shape, fields = fields_of(record.value)
                if shape == TOKEN_ROW:
                    yield from _token_row(fields, tokenizer)
                else:
                    yield _render(to_chat(shape, fields, record.are_cells), template(), counts)
                    counts.update(
                        f'records whose "{name}" is not read' for name in unread_fields(shape, fields)
                    )
            except NoTemplate as error:  # skipping records is no way out of this
                raise InputError(f"{record.where()}: {error}") from None
            except InputError as error:
                reject(record.where(), str(error).removesuffix("."), on_bad_record)

    def encode(batch: list[Rendered | np.ndarray]) -> list[np.ndarray]:
        encodings = iter(
            tokenizer.encode_with_offsets([each[0] for each in batch if isinstance(each, tuple)])
        )
        return [_marked(next(encodings), each[1]) if isinstance(each, tuple) else each for each in batch]

    # The tokenizer's cores go on with one batch while this thread renders the next.
    for encoded in map_ahead(encode, _batches(conversations()), workers=1):
        yield from encoded


def _render(chat: Chat, template: ChatTemplate, counts: Counter[str]) -> Rendered:
    source, name = template.source(chat), template.tokenizer.name
    calls = [call["function"] for message in chat.messages for call in message.get("tool_calls", ())]
    if calls and "tool_calls" not in source:
        raise InputError(f"the chat template of {name} would leave out its tool calls. Use another template.")
    if "arguments is string" not in source:  # OpenAI's are JSON text, which the template would quote again
        for call in calls:
            call["arguments"] = parsed(call.get("arguments") or {}, '"arguments" of a tool call', dict)
    counts["lists of tools that the template does not use"] += bool(chat.tools) and "tools" not in source
    text, spans = template.answers(chat)
    if not any(spans):
        raise InputError(f"the chat template of {name} leaves out its answers. Use another template.")
    if len(text) > MAX_UNBROKEN_CHARS:
        raise InputError(f"the conversation has over {MAX_UNBROKEN_CHARS:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"it holds {text[error.start]!a}, half of a surrogate pair. Remove it.") from None
    return text, spans


def _marked(encoding: Any, spans: list[range]) -> np.ndarray:
    """Count each token that has a character in one of the spans."""
    tokens, is_counted = range(len(encoding)), np.zeros(len(encoding), bool)
    for span in filter(None, spans):
        first = bisect_right(tokens, span.start, key=lambda token: encoding.token_to_chars(token)[1])
        stop = bisect_left(tokens, span.stop, key=lambda token: encoding.token_to_chars(token)[0])
        is_counted[first:stop] = True
    return mark(encoding.ids, is_counted)


def _token_row(fields: dict[str, Any], tokenizer: Tokenizer) -> list[np.ndarray]:
    """Return the conversations in a row of ids: one, unless its `position_ids` start again."""
    names = [name for name in (*TOKEN_ROW, "attention_mask", "position_ids") if fields.get(name) is not None]
    row = {name: np.array(_numbers(fields, name), np.int64) for name in {*TOKEN_ROW, *names}}
    start, stop = unmasked_span(row)
    ids, labels = row["input_ids"][start:stop], row["labels"][start:stop]
    is_counted = labels != IGNORE_INDEX
    if (differs := is_counted & (labels != ids))[1:].any():
        at = 1 + int(differs[1:].argmax())
        raise InputError(
            f"labels[{start + at}] is {labels[at]} and input_ids[{start + at}] is {ids[at]}. "
            f"Make each label its own token's id, unshifted, or {IGNORE_INDEX}."
        )
    cuts = np.flatnonzero(row.get("position_ids", np.ones(0))[start:stop] == 0)
    found = []
    for part, counts in zip(np.split(ids, cuts), np.split(is_counted, cuts), strict=True):
        if counts[1:].any():
            length = len(counts) - int(counts[::-1].argmax())  # what follows changes no loss
            check_row_ids(part[:length], tokenizer)
            found.append(mark(part[:length], counts[:length]))
    if not found:
        raise InputError(
            f"the row has no answer to learn from: its labels are all {IGNORE_INDEX}. Correct it."
        )
    return found


def _numbers(fields: dict[str, Any], name: str) -> list[int]:
    values = listed(fields, name)
    if not set(map(type, values)) <= {int, bool} or max(map(abs, values), default=0) >> 63:
        raise InputError(f'"{name}" is not a list of whole numbers. Correct it.')
    return values


def _batches(conversations: Iterable[Rendered | np.ndarray]) -> Iterator[list[Rendered | np.ndarray]]:
    batch, size = [], 0
    for each in conversations:
        batch.append(each)
        size += len(each[0] if isinstance(each, tuple) else each)
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch
