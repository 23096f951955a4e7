"""What `trace` is made of. It imports torch, so it is imported only when it is used."""
