"""Which code is running, and on what. Nothing here imports the code that it describes."""

UNKNOWN = "unknown"
