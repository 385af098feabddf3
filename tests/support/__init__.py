"""What the tests share: oracles, cases, and stand-ins for hardware."""
