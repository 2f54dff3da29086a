"""The operators in TE: decode rules, index maps, scales and epilogues."""
