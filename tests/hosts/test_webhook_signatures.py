"""Deliveries from a real server, checked by the Standard Webhooks library."""

import base64

import pytest
from standardwebhooks import Webhook, WebhookVerificationError
from starlette.requests import Request
from starlette.responses import Response

from tests.server.support import listening, serving, until
from waypost import InvalidInput

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


async def test_a_delivery_verifies_with_its_secret_and_nothing_else_does(db):
    got = []

    async def receiver(scope, receive, send):
        request = Request(scope, receive)
        got.append((await request.body(), dict(request.headers)))
        await Response()(scope, receive, send)

    async with listening(receiver) as url, serving(db, webhook_url=url, webhook_secret=SECRET) as server:
        run = await server.run("ann", "hello")
        body, headers = (await until(lambda: got))[0]
    for secret in (SECRET, SECRET.encode()):
        assert Webhook(secret).verify(body, headers)["run_id"] == run.id
    for secret, content in ((SECRET, body + b" "), (SECRET.replace("AAE", "BBE"), body)):
        with pytest.raises(WebhookVerificationError):
            Webhook(secret).verify(content, headers)


@pytest.mark.parametrize("secret", ["whsec_", "whsec_abcde", "whsec_密钥"])
async def test_a_secret_that_the_library_could_not_read_is_refused_at_the_start(db, secret):
    with pytest.raises(InvalidInput, match="not base64"):
        async with serving(db, webhook_url="http://127.0.0.1/unused", webhook_secret=secret):
            pass
