"""Measures shardwire against its speed targets. `./dev compare` runs it."""
