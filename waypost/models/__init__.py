"""The gateway that every model call goes through."""
