"""A Python function -> one program. Dynamo's guards would take a token longer than the GPU does."""
