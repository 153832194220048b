"""The commands behind the tables in the docs. Each prints its table as Markdown."""
