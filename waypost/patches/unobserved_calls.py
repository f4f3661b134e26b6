"""The gateway's model calls while no callback listens, without LangChain's reports of them.

`agenerate` describes each call for its handlers, and runs the call and its end in tasks of their own. With no handler
that comes to nothing, and it is a tenth of the CPU of an agent's turn. The model's cache and rate limiter still apply.
"""

from typing import Any

from langchain_core.callbacks import AsyncCallbackManager
from langchain_core.language_models._utils import _normalize_messages
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult, RunInfo

from waypost.models.contract import PURPOSE

_FOR_HANDLERS = {"ls_structured_output_format", "structured_output_format"}


async def generate(
    model: Any,
    prompts: list[list[BaseMessage]],
    /,
    stop: Any = None,
    callbacks: Any = None,
    *,
    tags: Any = None,
    metadata: Any = None,
    run_name: Any = None,
    run_id: Any = None,
    **options: Any,
) -> LLMResult | None:
    """What `agenerate` returns, or None unless this is the gateway's one prompt and no handler would hear of it."""
    if PURPOSE not in (metadata or ()) or len(prompts) != 1 or not _FOR_HANDLERS.isdisjoint(options):
        return None
    manager = AsyncCallbackManager.configure(
        callbacks, model.callbacks, model.verbose, tags, model.tags, metadata, model.metadata
    )
    if manager.handlers:
        return None
    (run,) = await manager.on_chat_model_start({}, prompts, run_id=run_id)
    result = await model._agenerate_with_cache(_normalize_messages(prompts[0]), stop=stop, run_manager=run, **options)
    output = model._combine_llm_outputs([result.llm_output])
    return LLMResult(generations=[result.generations], llm_output=output, run=[RunInfo(run_id=run.run_id)])
