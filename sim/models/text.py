"""How a text model is called: `module(input_ids, attention_mask=…)`, on texts of any lengths.

Rows are [texts, 1 or 2, width], as `read_tokens` gives them. That width is the longest text's, so
it is private. Every call cuts its rows down to the longest among them.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from fedbound.sim.data.formats.tokens import ABSENT, IDS, MASK, TYPES, Padding, Tokens, read_tokens
from fedbound.sim.data.preprocessing import Public
from fedbound.sim.errors import InputError


class Text(Public):
    """What is known of a text model. All of it follows from the starting model."""

    vocabulary: int = Field(ge=1)
    padding: Padding
    takes_mask: bool = True
    pads: bool = True  # whether padding leaves its outputs alone, so that lengths may be mixed
    per_token: bool = False  # whether it has outputs for each token, and not for the whole text
    language_model: bool = False  # whether those outputs are the tokens of its vocabulary
    causal: bool = False  # whether they are about the next token

    def read(self, given: Any, tail: str = "") -> Tokens:
        """Read a tokenizer's output, or its ids alone."""
        named = given if isinstance(given, Mapping) else {IDS: given}
        if IDS + tail not in named:
            raise InputError(f"there is no {IDS + tail!r}. Give a tokenizer's output.")
        return read_tokens(named, self.padding, self.vocabulary, tail)

    def logits(self, forward: Callable[..., Any], rows: Tensor) -> Tensor:
        """Call the model. Outputs for tokens are [texts, the longest's length, classes]."""
        lengths = lengths_of(rows)
        rows = rows[..., : int(lengths.max())]
        mask = rows[:, 0] != ABSENT
        ids = rows[:, 0].where(mask, self.padding.token or 0)
        mask[:, 0] = True  # attention to nothing at all is undefined
        keys = {MASK: mask.long()} if self.takes_mask else {}
        if rows.shape[1] > 1:
            keys[TYPES] = rows[:, 1].clamp(min=0)
        found = forward(ids, **keys)
        found = found[0] if isinstance(found, tuple | list) else found
        found = found["logits"] if isinstance(found, Mapping) else getattr(found, "logits", found)
        # Prompt tuning puts outputs for its own virtual tokens first.
        has_more = self.per_token and found.shape[1] > ids.shape[1]
        return found[:, -ids.shape[1] :] if has_more else found

    def passes(self, rows: Tensor, most_tokens: int) -> Iterator[Tensor]:
        """Yield the places of texts of similar length, with at most so many tokens once padded."""
        lengths, order = lengths_of(rows).sort(stable=True)
        sizes, start = lengths.tolist(), 0
        for stop in range(1, len(sizes) + 1):
            if (
                stop == len(sizes)
                or (stop + 1 - start) * sizes[stop] > most_tokens
                or (not self.pads and sizes[stop] != sizes[start])
            ):
                yield order[start:stop]
                start = stop


def lengths_of(rows: Tensor) -> Tensor:
    """Return the number of tokens in each row. An empty text is run as one token of padding."""
    return (rows[:, 0] != ABSENT).sum(1).clamp(min=1)
