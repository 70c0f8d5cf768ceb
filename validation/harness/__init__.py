"""The part of `validation.e2e` that knows nothing about any one operator."""
