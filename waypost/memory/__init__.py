"""The prompt window, long-term memory and knowledge."""
