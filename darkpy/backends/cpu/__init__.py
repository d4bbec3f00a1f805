"""The CPU engine; docs/architecture.md explains how its parts fit."""
