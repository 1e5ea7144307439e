from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.workers.text.stops import StopMatcher

quick = settings(derandomize=True, deadline=None, max_examples=600)
stop_lists = st.lists(st.text("ab.", min_size=1, max_size=5), max_size=4)
token_texts = st.lists(st.text("ab.c", max_size=4), max_size=12)


def by_the_rules(stops, texts, include, min_tokens):
    """The output and the match, by searching the whole text after each token."""
    text = ""
    for count, added in enumerate(texts, 1):
        old, text = len(text), text + added
        matches = [(text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in stops]
        if count > min_tokens and (matches := [match for match in matches if match[0] >= 0]):
            start, stop = min(matches)
            return text[: start + len(stop) * include], stop
    return text, None


@quick
@given(stop_lists, token_texts, st.booleans(), st.integers(0, 3))
def test_matches_as_a_search_of_the_whole_text_would(stops, texts, include, min_tokens):
    matcher, output = StopMatcher(stops, include), ""
    for count, text in enumerate(texts, 1):
        output += matcher.push(text, count > min_tokens)
        if matcher.matched is not None:
            break
    assert (output + matcher.flush(), matcher.matched) == by_the_rules(stops, texts, include, min_tokens)


@quick
@given(stop_lists, token_texts)
def test_holds_back_only_what_could_start_a_stop_string(stops, texts):
    matcher = StopMatcher(stops, include=False)
    released = "".join(matcher.push(text, armed=False) for text in texts)
    held = matcher.flush()
    assert released + held == "".join(texts)
    assert not held or any(stop.startswith(held) for stop in stops)


def test_an_empty_stop_string_matches_nothing():
    matcher = StopMatcher([""], include=False)
    assert (matcher.push("abc", True), matcher.matched) == ("abc", None)


def test_a_long_stop_string_that_overlaps_itself():
    stop = "a" * 5000 + "b"
    matcher = StopMatcher([stop], include=False)
    output = "".join(matcher.push(text, True) for text in ["aa"] * 3000 + ["bc"])
    assert (output, matcher.matched) == ("a" * 1000, stop)


def test_matchers_with_the_same_stop_strings_keep_their_own_place():
    first, second = StopMatcher(["abc"], False), StopMatcher(["abc"], False)
    assert [first.push("ab"), second.push("c"), first.push("c")] == ["", "c", ""]
    assert (first.matched, second.matched) == ("abc", None)
