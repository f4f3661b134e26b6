"""What the fork server loads once, so that a child starts at once."""

import gc
from importlib import import_module

from tests.retail.recordings import model_for

for name in (
    "alembic.command", "alembic.config", "alembic.op", "sqlalchemy.dialects.sqlite",
    "genai_prices.data", "prometheus_client", "openai.resources.chat", "waypost.models.gateway",
    "waypost.runs.driver",
):  # fmt: skip
    import_module(name)

model_for("warm", "http://127.0.0.1/v1")  # This builds the client, and sends nothing.
gc.freeze()  # Or each child's first collection would walk, and so copy, all of it.
