"""Foveal inside other frameworks. Importing `foveal.integrations.transformers` registers it there."""
