"""From regions of core ops to StableHLO."""
