"""Runs one model on several processes, over mx.distributed."""
