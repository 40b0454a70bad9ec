"""Running a policy without training it: scoring it on questions, and asking it."""
