"""The benchmark behind `stepfuse bench`."""
