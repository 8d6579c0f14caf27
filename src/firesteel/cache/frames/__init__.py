"""What Dynamo makes of a frame, kept so that a restart need not trace it."""
