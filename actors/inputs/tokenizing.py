"""Tokenizes a long text a window at a time, and gives the tokens of the whole.

A tokenizer takes over 100 bytes of memory for each byte that it is given at once.
"""

import re
from itertools import chain, islice

from stepfuse.actors.vocabulary import Vocabulary

WINDOW = 2**16
# A window is encoded after this much of the text before it, so that it begins as in the whole.
_LEAD = 512
_WORD_END = re.compile(r"(?<=[^\W_])\W")


def tokenized(text: str, vocabulary: Vocabulary, framed: bool, most: int) -> list[int]:
    """Stops soon after `most` tokens. `framed` lets the tokenizer add a BOS and the like."""
    if len(text) <= 2 * WINDOW:
        return vocabulary.encode(text, framed)
    closing, done = vocabulary.closing * framed, _cut(text, 0, vocabulary)
    tokens = vocabulary.encode(text[:done], framed)
    del tokens[len(tokens) - len(closing) :]
    while done < len(text) and len(tokens) <= most:
        end, lead = _cut(text, done, vocabulary), vocabulary.encode(text[done - _LEAD : done])
        tokens += vocabulary.encode(text[done - _LEAD : end])[len(lead) :]
        done = end
    tokens += closing
    return tokens


def _cut(text: str, start: int, vocabulary: Vocabulary) -> int:
    """Returns the end of the window: a place between two tokens, and after a word if there is one.

    Only a run of a whole window with no word's end can get other tokens than it would at once.
    """
    first, last = start + WINDOW, start + 2 * WINDOW
    if last >= len(text):
        return len(text)
    word_ends = (found.start() for found in _WORD_END.finditer(text, first, last))
    for at in chain(islice(word_ends, 64), range(last - _LEAD, last)):
        lead = vocabulary.encode(text[at - _LEAD : at])
        if vocabulary.encode(text[at - _LEAD : at + _LEAD])[: len(lead)] == lead:
            return at
    return len(text)
