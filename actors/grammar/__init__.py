"""Constraints on a reply: what users may give, how it is compiled, and a row's state in it."""
