"""Measuring a model or a device: rates, estimates, quality, lock-step and the self-test."""
