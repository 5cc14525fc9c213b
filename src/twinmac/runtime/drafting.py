"""A smaller model on the same device, whose top choices are one more source of guesses.

Each of its passes runs the whole tree as it stands, which costs little more than one row. The tree
is then grown again, and that repeats while its new nodes promise more than a pass costs.
"""

from twinmac.compiler.batches import ANYWHERE, Batch, next_batch_size
from twinmac.compiler.memory.lists import TABLE_ENTRIES
from twinmac.runtime.guessing import DRAFT, Guesses
from twinmac.runtime.pool import Lease
from twinmac.runtime.runner import DeviceRunner, Outcome
from twinmac.runtime.stream import Piece, Stream, batch_of, root_rows, tokens_of

GAIN = 0.8
"""The tokens that a node is worth once the draft model has seen it."""
MOST_PASSES = 8


class Drafter:
    """It has a pool of its own. A stream for which that has no room goes without."""

    def __init__(self, runner: DeviceRunner) -> None:
        self._runner, self._rows = runner, runner.max_tokens(ANYWHERE)
        self.forget()

    def forget(self) -> None:
        self._pool = self._runner.new_pool()
        self._leases: dict[Stream, Lease] = {}

    def improve(
        self, trees: dict[Stream, Guesses], streams: list[Stream], runs: list[Outcome]
    ) -> None:
        """Replace some of the `trees`, and add to the `runs` those that this took."""
        for stream, lease in list(self._leases.items()):
            if not (stream.lease and self._pool.suits(lease, len(stream.text))):
                self._pool.release(self._leases.pop(stream), stream.text)
        self._read_on([it for it in streams if it.lease and it.new_guesser], runs)
        for _ in range(MOST_PASSES):
            if not (pieces := self._worthwhile(trees)):
                break
            for piece, root in root_rows(pieces, self._run(pieces, runs)):
                assert piece.stream.guesser
                piece.stream.guesser.learn(runs[-1].logits, root, piece.end, DRAFT)
                trees[piece.stream] = piece.stream.guesser.guess_again()

    def _read_on(self, streams: list[Stream], runs: list[Outcome]) -> None:
        """One batch of a text that is far ahead, so that nobody waits for a whole prompt."""
        for stream in streams:
            text = stream.text
            if stream not in self._leases and (lease := self._pool.claim(text[:-1], len(text))):
                self._leases[stream] = lease
            lease = self._leases.get(stream)
            if lease and (missing := len(text) - 1 - lease.filled) > self._rows // 4:
                end = lease.filled + next_batch_size(missing, self._runner.max_tokens(lease.filled))
                if self._pool.extend(lease, end):
                    self._run([Piece(stream, lease, lease.filled, end, wants_token=False)], runs)
                    return

    def _worthwhile(self, trees: dict[Stream, Guesses]) -> list[Piece]:
        pieces, rows, entries, worth, price = [], 0, 0, 0.0, 0.0
        for stream, guesses in trees.items():
            if (lease := self._leases.get(stream)) and (guesser := stream.guesser):
                end = len(stream.text)
                piece = Piece(stream, lease, min(lease.filled, end - 1), end, True, guesses)
                prices = guesser.tariff(self._runner.prices, end)
                fits = rows + piece.size < len(prices) and self._pool.extend(
                    lease, piece.start + piece.size
                )
                if fits and entries + len(lease.pages) <= TABLE_ENTRIES:
                    pieces.append(piece)
                    rows, entries = rows + piece.size, entries + len(lease.pages)
                    worth += GAIN * guesser.worth_of_drafting() / len(trees)
                    price = max(price, prices[rows])
        return pieces if worth > price else []

    def _run(self, pieces: list[Piece], runs: list[Outcome]) -> Batch:
        runner, batch = self._runner, batch_of(pieces)
        runs += runner.copy_pages(self._pool.copies)
        runner.start(runner.prepare(batch), tokens_of(pieces))
        runs.append(runner.finish())
        for piece in pieces:
            piece.lease.filled = piece.end
            self._pool.note(piece.lease, piece.stream.text)
        return batch
