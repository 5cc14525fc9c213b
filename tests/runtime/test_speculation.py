from twinmac.runtime.guessing import Guesser


def cheap(position, guesses):
    return 1 + guesses / 1000


def test_the_guess_follows_the_longest_match_not_the_latest():
    text = [1, 2, 3, 4, 50, 51, 52, 9, 4, 60, 61, 62, 1, 2, 3, 4]
    assert Guesser(text, 64, cheap).guess(3) == [50, 51, 52]


def test_a_guess_goes_round_a_loop_up_to_the_limit():
    assert Guesser([7, 8] * 100, 256, cheap).guess(99) == ([7, 8] * 16)[:31]


def test_appended_tokens_are_matched_like_the_prompt():
    guesser = Guesser([5], 64, cheap)
    assert guesser.guess(2) == []
    for token in [1, 2, 3, 4, 5, 1, 2]:
        guesser.append(token)
    assert guesser.guess(2) == [3, 4]


def test_nothing_is_guessed_where_checking_costs_as_much_as_decoding():
    assert Guesser([7, 8] * 20, 64, lambda position, guesses: 1 + guesses).guess(8) == []


def test_matches_that_keep_failing_lose_their_trust():
    def guesses_after(rounds):
        guesser = Guesser([1, 2, 99], 256, lambda position, guesses: 1.15)
        for index in range(rounds):
            for token in (1, 2, 100 + index):
                guesser.append(token)
        guesser.append(1)
        guesser.append(2)
        return guesser.guess(1)

    assert guesses_after(0) == [99]
    assert guesses_after(30) == []
