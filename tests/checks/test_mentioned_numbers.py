"""The search tries the numbers that an assumption's code mentions, on every Python."""

from fedbound.checks.search.instances.scope import _numbers


def test_small_and_large_numbers_are_found_in_inner_functions_too():
    def assumption(s):
        steps = s.T >= 1000 and s.Q == 37 and s.N in (5, 6)
        return steps and any(rate < 0.25 for rate in s.rates)

    assert _numbers(assumption.__code__) - {1} == {37, 1000, 5, 6, 0.25}
