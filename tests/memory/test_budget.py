import pytest

import forebay as fb
from forebay._system import limits
from forebay.errors import BudgetError, ForebayWarning
from forebay.memory.budget import Cache, Reservation


def test_caches_share_what_is_not_reserved():
    budget, shares = fb.Budget(1000), {}

    def cache(name, content, wanted):
        return Cache(budget, content, wanted, lambda share: shares.update({name: share}))

    cache("small", "a", 100), cache("large", "b", 5000), cache("same", "b", 5000)
    assert shares == {"small": 100, "large": 900, "same": 900}
    reservation = Reservation(budget, "a test", "stop")
    reservation.grow({"things": 900})
    assert shares == {"small": 50, "large": 50, "same": 50}
    with pytest.raises(BudgetError, match=r"at least 1\.1 kB"):
        reservation.grow({"more": 200})
    reservation.release(), reservation.release()
    assert shares["large"] == 900


def test_the_default_is_most_of_what_is_available_divided_among_local_ranks(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 8000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert fb.Budget().nbytes == 2000


def test_a_budget_above_the_limit_brings_a_warning():
    with pytest.warns(ForebayWarning, match="more than"):
        fb.Budget("900TB")
