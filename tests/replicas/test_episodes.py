"""A continuation carries its depths to whichever replica runs it."""

from tests.episodes import assert_same_turns, play


def test_an_episode_on_replicas_is_that_of_one_engine(make_replicated, make_llm):
    llm, _ = make_replicated()
    turns = play(llm)
    assert_same_turns(turns, play(make_llm(enable_prefix_caching=False)))
    assert turns[2].num_cached_tokens == 20  # of idle replicas, the first gets the request
