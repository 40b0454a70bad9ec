"""The error that the command line reports as one message, without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the place."""
