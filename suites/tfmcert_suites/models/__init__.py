"""One case per model and table: `pytest --pyargs tfmcert_suites.models`."""
