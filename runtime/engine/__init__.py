"""The engine: its messages, its loop, the scheduler, and the input batch."""
