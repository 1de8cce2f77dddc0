"""The token cache: files tokenized once, into checksummed arrays."""
