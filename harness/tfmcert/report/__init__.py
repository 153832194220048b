"""Results as people and CI systems read them. Nothing here computes a figure."""
