"""Packs a user's dataset and traces a user's model, for `mlctl`. The contract is proto/mlctl/v1/export.proto."""
