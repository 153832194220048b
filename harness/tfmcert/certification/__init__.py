"""From a label map to a verdict, with the checks and readings that go with one."""
