"""List prices, against the library that holds them."""

from datetime import UTC, datetime, time
from decimal import Decimal
from types import SimpleNamespace

from genai_prices import Usage, types
from genai_prices.data import providers

from waypost.models import prices
from waypost.models.prices import Tokens


def test_every_listed_model_costs_exactly_what_the_library_says():
    for provider in providers:
        for model in provider.models:
            cost = prices.ListPrice(model)
            starts = {
                tier.start
                for rate in vars(model.get_prices(datetime.now(UTC))).values()
                for tier in getattr(rate, "tiers", ())
            }
            for given in (12_345, *starts, *(start + 1 for start in starts)):
                used = Tokens(given, 678, given // 3, given // 7)
                usage = Usage(
                    input_tokens=given,
                    output_tokens=used.output,
                    cache_read_tokens=used.cached,
                    cache_write_tokens=used.written,
                )
                assert cost(used) == float(model.calc_price(usage, provider).total_price), model.id


def test_a_price_that_depends_on_the_hour_follows_the_clock(monkeypatch):
    day = types.TimeOfDateConstraint(time(8, tzinfo=UTC), time(20, tzinfo=UTC))
    offers = [
        types.ConditionalPrice(constraint=when, prices=types.ModelPrice(input_mtok=Decimal(dollars)))
        for when, dollars in ((None, 1), (day, 2))
    ]
    cost = prices.ListPrice(types.ModelInfo("test", types.ClauseEquals("test"), prices=offers))
    hours = iter(datetime(2026, 5, 8, hour, tzinfo=UTC) for hour in (7, 9, 21))
    monkeypatch.setattr(prices, "datetime", SimpleNamespace(now=lambda _: next(hours)))
    assert [cost(Tokens(1_000_000, 0)) for _ in range(3)] == [1, 2, 1]
