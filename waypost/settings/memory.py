"""Settings for long-term memory and knowledge."""

from pydantic import Field, PositiveInt, SecretStr

from waypost.settings.section import Section


class MemorySettings(Section):
    """The `[memory]` table."""

    embedder: str = "Xenova/all-MiniLM-L6-v2"
    """A model on the Hugging Face hub or in a folder, or "none" to search by keywords alone."""
    embedder_threads: PositiveInt | None = None
    chroma_url: str | None = Field(default=None, pattern=r"^https?://\S+$", repr=False)
    chroma_token: SecretStr | None = None
    chroma_prefix: str = Field(default="waypost", pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,60}$")
    min_similarity: float = Field(default=0.25, ge=0, le=1)
    """The cosine from which a text that shares no keyword with the query counts as relevant."""
    recall_items: PositiveInt = 8
    recall_characters: int = Field(default=4000, ge=1000)
