"""`waypost serve` and `waypost token`."""

from typing import Annotated, Literal

import typer

from waypost.cli.common import Json, Setup, until_stopped, with_runner
from waypost.cli.lazy import output, values

Role = Literal["user", "approver", "auditor", "sender", "admin"]


def serve(
    setup: Setup,
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: 8000. 0 takes a free one.")] = None,
    worker: Annotated[bool, typer.Option(help="With Redis, --no-worker leaves runs to `waypost worker`.")] = True,
) -> None:
    """Serve the HTTP API and the approval console. The admin token is WAYPOST_TOKEN, or a new one."""
    from waypost.server import process
    from waypost.storage.tokens import new_secret

    runner = setup.runner(need_code=True, log_level="info")
    settings = runner.settings
    token = settings.token.get_secret_value().strip() if settings.token else new_secret()

    def announce(address: str) -> None:
        made = f"\nAdmin token: {token}\nIt lasts until the server stops. Set WAYPOST_TOKEN to keep one."
        print(f"Waypost is serving at {address}{'' if settings.token else made}", flush=True)

    where = host or settings.server.host, settings.server.port if port is None else port
    until_stopped(runner, lambda runner: process.serve(runner, *where, token, worker, announce))


def create_token(
    setup: Setup,
    name: Annotated[str, typer.Argument(help="Who holds it: the `user` of its runs and the `by` of its decisions.")],
    role: Annotated[Role, typer.Option(help="What it may do on the server.")] = "user",
    group: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A group whose seat an approver fills in an Approval. Repeat for more."),
    ] = None,
    run_role: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A role that its runs' tools see. Repeat for more."),
    ] = None,
    context: Annotated[str, typer.Option(metavar="JSON", help="The context of its runs.")] = "{}",
    days: Annotated[float | None, typer.Option(help="How long it lasts. Default: until it is revoked.")] = None,
    as_json: Json = False,
) -> None:
    """Make a token, and print its secret. Only a hash is stored."""
    from waypost.server import credentials

    given = values.json_object(context, "--context")
    token, secret = with_runner(
        setup.runner(need_code=False),
        lambda runner: credentials.create(
            runner.services.store.db, name, role, run_role or (), given, days, group or ()
        ),
    )
    if as_json:
        return output.write_json(vars(token) | {"secret": secret}, None)
    print(secret)
    return output.note(f"That is token {token.id}, with the role {token.role}. It is not shown again.")


def list_tokens(setup: Setup, as_json: Json = False) -> None:
    """List the stored tokens, without their secrets, and the sign-ins through an identity provider."""
    from waypost.storage import tokens

    found = setup.listing(lambda runner: runner.services.store.db.read(tokens.listed))
    if as_json:
        return output.write_json(found)
    rows = []
    for token in found:
        expires = f"{token.expires_at:%Y-%m-%d}" if token.expires_at else "never"
        holder = token.name + (f" ({', '.join(token.groups)})" if token.groups else "")
        holder += f", signed in through {token.issuer}" if token.issuer else ""
        rows.append((token.id, token.role, expires, holder))
    if_none = "There are no tokens. `waypost token create NAME` makes one."
    return output.write_table(("ID", "ROLE", "EXPIRES", "NAME"), rows, if_none)


def revoke_token(
    setup: Setup, token_id: Annotated[str, typer.Argument(metavar="ID", help="As `waypost token list` shows it.")]
) -> None:
    """Delete a token, and end its sessions in the console."""
    from waypost.storage import tokens

    setup.on_database(lambda runner: runner.services.store.db.write(lambda tx: tokens.revoke(tx, token_id), "token"))
    print(f"Token {token_id} is revoked.")
