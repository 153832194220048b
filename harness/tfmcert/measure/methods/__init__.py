"""The ways to reach a verdict. Each file declares its `Method`s."""
