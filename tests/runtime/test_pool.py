from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from twinmac.runtime.pool import Pool


class Memory:
    """What each slot holds: the whole text up to its token, as a KV cache depends on it."""

    def __init__(self, pages):
        self.pool, self.pages = Pool(pages), [[None] * 64 for _ in range(pages)]

    def run(self, text):
        """Returns the lease, and how much of the text was found."""
        if not (lease := self.pool.claim(text, len(text))):
            return None, 0
        for source, target in self.pool.copies:
            self.pages[target] = self.pages[source][:]
        self.pool.copies.clear()
        found = lease.filled
        for slot in range(found, len(text)):
            self.pages[lease.pages[slot // 64]][slot % 64] = text[: slot + 1]
        lease.filled = len(text)
        self.pool.note(lease, text)
        return lease, found

    def holds(self, lease, text):
        slots = range(len(text))
        return all(self.pages[lease.pages[it // 64]][it % 64] == text[: it + 1] for it in slots)


def common(a, b):
    return len([*takewhile(lambda it: it[0] == it[1], zip(a, b, strict=False))])


RUNS = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from([1, 20, 44, 64])), min_size=1, max_size=4
)
TEXTS = RUNS.map(lambda runs: [token for token, count in runs for _ in range(count)])


@given(pages=st.integers(4, 12), steps=st.lists(TEXTS | st.integers(0, 9), max_size=30))
def test_every_lease_holds_its_own_text_and_no_page_is_lost(pages, steps):
    memory, held = Memory(pages), []
    for step in steps:
        if isinstance(step, list):
            lease, _ = memory.run(step)
            assert lease or held
            held += [(lease, step)] if lease else []
        elif held:
            memory.pool.release(*held.pop(step % len(held)))
        assert all(memory.holds(*it) for it in held)
        assert memory.pool.free == pages - len({page for it, _ in held for page in it.pages})


@given(texts=st.lists(TEXTS, max_size=8), keeps=st.booleans())
def test_a_large_pool_finds_the_longest_beginning_that_any_text_had(texts, keeps):
    memory = Memory(32)
    for index, text in enumerate(texts):
        lease, found = memory.run(text)
        assert found == max((common(text, it) for it in texts[:index]), default=0)
        if not keeps:
            memory.pool.release(lease, text)


def test_the_oldest_text_is_forgotten_first_and_from_its_end():
    memory = Memory(6)
    for text in ([1] * 192, [2] * 192, [3] * 64):
        memory.pool.release(memory.run(text)[0], text)
    assert [memory.run(it)[1] for it in ([2] * 192, [1] * 192)] == [192, 128]


def test_a_text_that_goes_on_takes_its_last_page_back_without_a_copy():
    memory = Memory(6)
    first, _ = memory.run([1] * 70)
    memory.pool.release(first, [1] * 70)
    assert memory.pool.claim([1] * 90, 90).pages == first.pages and not memory.pool.copies
