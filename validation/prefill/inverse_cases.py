"""Cases for a kernel that inverts each chunk only as precisely as it seems to need, and reuses the space for it."""

from collections.abc import Iterator
from functools import partial

from pla._contract import Rule
from pla.reference.chunked import CHUNK
from validation.harness.definitions import Case, Size
from validation.metrics import DEGENERATE_LIMIT
from validation.prefill.options import given
from validation.prefill.recipe import Recipe, case, large
from validation.prefill.values import correlated_keys, filled, nan_tokens, periodic_keys, repeated_key, scaled

# In a ring of up to four chunks, every place holds an ordinary one, later one of these, and then an ordinary one.
HARD_CHUNKS = (2, 4, 5, 7, 10, 11, 12)
# No key comes twice within 16 tokens, so a chunk's diagonal tiles look ordinary, and those below them are not.
PERIODS = (16, 17, 32, 48)
# With over 88 pairs of a sequence and a head, a Hopper block takes a whole head. So few tokens are never split.
WHOLE_HEADS, UNSPLIT_LENGTH = 92, 1000

long = partial(case, size=Size.LONG)


def inverse_cases(rule: Rule) -> Iterator[Case]:
    if rule == "lightning":
        return
    base = Recipe(rule, lengths=(UNSPLIT_LENGTH,))
    yield from _alternating(base)
    yield from _periodic(base)
    if rule == "kda":
        yield from _weak_writes(base)
        yield from _records(base)


def _alternating(base: Recipe) -> Iterator[Case]:
    # With no decay, an inverse in one fp16 part is off by about 3%. Ordinary decay would hide that.
    hard = (repeated_key(chunk * CHUNK, (chunk + 1) * CHUNK, beta=1.99) for chunk in HARD_CHUNKS)
    few = base.but(*hard, filled(g=0.0))
    yield long("degenerate/some-chunks", few, limit=DEGENERATE_LIMIT, by_chunk=True)
    degenerate = partial(large, limit=DEGENERATE_LIMIT, by_chunk=True)
    yield degenerate("degenerate/some-chunks-whole-heads", few.but(heads=(4, WHOLE_HEADS)))
    if base.rule == "gdn":
        # Each of a pair of blocks' six own buffers is ordinary, hard and ordinary in turn. The flag rules out a split.
        six = (repeated_key(chunk * CHUNK, (chunk + 1) * CHUNK, beta=1.99) for chunk in range(6, 12))
        pair = base.but(*six, filled(g=0.0), given(batch_invariant=True), lengths=(18 * CHUNK,))
        yield degenerate("degenerate/six-chunks-in-a-row", pair)
    if base.rule == "kda":
        # Each block that makes records then has five or more, of both kinds.
        yield degenerate("degenerate/some-chunks-many-records", few.but(heads=(4, 44)))


def _periodic(base: Recipe) -> Iterator[Case]:
    for suffix, make, value_heads in (("", long, len(PERIODS)), ("-whole-heads", large, WHOLE_HEADS)):
        keys = base.but(periodic_keys(*PERIODS), filled(g=0.0), heads=(len(PERIODS), value_heads))
        yield make(f"correlated/periodic-no-decay{suffix}", keys)
        yield make(f"degenerate/periodic-beta-1.99{suffix}", keys.but(filled(beta=1.99)), limit=DEGENERATE_LIMIT)


def _weak_writes(base: Recipe) -> Iterator[Case]:
    """One key, yet chunks that look ordinary. The roundings of its decayed copies add up until they are forgotten."""
    weak = base.but(correlated_keys(0.003), filled(beta=0.4), lengths=(4096,))
    yield long("correlated/weak-writes-slow-decay", weak.but(scaled(g=0.001)))
    yield long("correlated/weak-writes-halved-in-a-chunk", weak.but(filled(g=-0.011)))


def _records(base: Recipe) -> Iterator[Case]:
    """Few heads, yet five of their chunks for each multiprocessor to prepare. Sequence 2 is padding."""
    ragged = base.but(nan_tokens(1409, 2562), heads=(2, 8), lengths=(1409, 0, 1153, 1530, 1217), slots=(4, 3, -1, 1, 0))
    yield large("lengths/many-records", ragged, by_chunk=True)
    # The flag rules out a plan, which might do without records. Steep chunks take longer, and so shift the timing.
    steep = (filled(slice(token, token + 8), g=-20.0) for token in range(2600, sum(ragged.lengths), 300))
    uneven = ragged.but(*steep, given(batch_invariant=True))
    yield large("serving/races-many-records", uneven, by_chunk=True, procedure="races")
