"""The lemmas as properties: `pytest --pyargs tfmcert_suites.lemmas`."""
