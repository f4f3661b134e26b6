"""A function that makes a graph for each run, in any of the forms that `langgraph.json` allows."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.store.base import BaseStore

from waypost.engine.scope import in_factory
from waypost.errors import InvalidInput, describe
from waypost.patches.server_runtime import server_runtime


@asynccontextmanager
async def made_by(
    factory: Callable[..., Any], owner: str, config: RunnableConfig, context: Any, store: BaseStore
) -> AsyncIterator[Any]:
    """Call a factory with the config, the runtime, both or neither. A context manager stays open meanwhile."""
    async with AsyncExitStack() as stack:
        token = in_factory.set(True)
        try:
            given = {
                name: server_runtime(config, context, store) if _is_runtime(parameter) else config
                for name, parameter in inspect.signature(factory).parameters.items()
                if _is_runtime(parameter) or _is_config(parameter)
            }
            # A sync one often connects to something, which must not hold up other runs.
            made = await asyncio.to_thread(factory, **given)
            made = await made if inspect.isawaitable(made) else made
            if isinstance(made, AbstractAsyncContextManager):
                made = await stack.enter_async_context(made)
            elif isinstance(made, AbstractContextManager):
                made = stack.enter_context(made)
        except Exception as error:
            raise InvalidInput(f"The factory of {owner} raised {describe(error)}. Mend it, then resume.") from error
        finally:
            in_factory.reset(token)
        yield made


def _is_runtime(parameter: inspect.Parameter) -> bool:
    return parameter.name == "runtime" or "Runtime" in str(parameter.annotation)


def _is_config(parameter: inspect.Parameter) -> bool:
    is_needed = parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
    return is_needed or parameter.name == "config" or "RunnableConfig" in str(parameter.annotation)
