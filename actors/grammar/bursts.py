"""Finds the tokens that end a burst, because a choice's mask may change after them."""

import re
from collections.abc import Iterable, Mapping

from stepfuse.actors.grammar.markers import Marker, Stage
from stepfuse.actors.vocabulary import Vocabulary


def burst_ends(
    vocabulary: Vocabulary,
    exits: Mapping[Stage, tuple[Marker, ...]],
    triggers: Iterable[bytes],
    ends: frozenset[int],
) -> dict[Stage, frozenset[int]]:
    """Returns for each stage `ends`, and each token that may begin a marker or finish a trigger.

    A token too many only costs a step's round trip. It may scan the vocabulary, which is slow.
    """
    texts = sorted({trigger[-2:].decode("latin-1") for trigger in triggers})
    filling = "|".join(rf"{re.escape(text)}|\A{re.escape(text[-1])}" for text in texts)
    in_content = ends | vocabulary.matching(filling, in_symbols=False) if texts else ends
    found = {}
    for stage in Stage:
        # From an opening stage, a burst runs on into content.
        markers = (
            *exits.get(stage, ()),
            *(exits.get(Stage.CONTENT, ()) if stage.is_opening else ()),
        )
        found[stage] = ends if stage is Stage.REASONING else in_content
        for start in {marker.symbols[:2] for marker in markers}:
            pattern = rf"{re.escape(start)}|{re.escape(start[:1])}\Z"
            found[stage] |= vocabulary.matching(pattern, in_symbols=True)
    return found
