"""The seeded training of the miniatures that ship with the package."""
