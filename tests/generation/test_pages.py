"""The allocator by itself, against a plain account of who holds what."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from fakmodels.cache.pages import Allocator

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=4).map(tuple)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(["take", "release", "find", "forget"]), st.integers(0, 9), TOKENS)))
def test_no_page_is_lost_or_given_twice_and_a_found_one_holds_its_tokens(actions):
    pages = Allocator()
    pages.grow(4)
    users = Counter()
    contents = {}
    for action, number, tokens in actions:
        held = sorted(users.elements())
        if action == "take" and pages.available:
            page = pages.take()
            assert page not in held
            users[page] += 1
            contents[page] = tokens
            pages.label(page, b"prefix", tokens)
        elif action == "release" and held:
            users[held[number % len(held)]] -= 1
            pages.release(held[number % len(held)], is_passed=number > 4)
        elif action == "forget":
            pages.forget(number % 4)
            contents.pop(number % 4, None)
        elif action == "find":
            page, count = pages.find(b"prefix", tokens)
            assert pages.find(b"another", tokens)[1] == 0
            if count:
                assert contents[page][:count] == tokens[:count]
                pages.share(page)
                users[page] += 1
        assert pages.in_use == len(+users)


def test_free_pages_go_first_then_those_behind_a_window_then_the_oldest():
    pages = Allocator()
    pages.grow(4)
    for page in [pages.take() for _ in range(4)][:3]:
        pages.label(page, b"", (page,))
    for page in (1, 0, 2, 3):
        pages.release(page, is_passed=page == 2)
    assert [pages.take() for _ in range(4)] == [3, 2, 1, 0]
