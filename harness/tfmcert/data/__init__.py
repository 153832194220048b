"""Tables, and seeded contexts drawn from them."""
