"""The part of the LangGraph Server API that langgraph-sdk, RemoteGraph and chat clients use."""
