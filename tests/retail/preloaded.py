"""What the fork server imports once, so that a child starts at once."""

import openai.resources.chat  # noqa: F401

import waypost.models.gateway
import waypost.runs.driver  # noqa: F401
from tests.retail.recordings import model_for

model_for("warm", "http://127.0.0.1/v1")  # This builds the client, and sends nothing.
