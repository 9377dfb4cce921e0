"""A Python function -> one program, without Dynamo."""
