"""The errors that the command line reports as one message, without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the place."""


class Outage(Exception):
    """A service is down or busy. The same command may work later, so its exit status asks a launcher for a restart."""
