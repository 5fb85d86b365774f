"""Bufferisation: gives each tensor a place in memory."""
