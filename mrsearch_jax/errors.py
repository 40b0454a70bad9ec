"""The errors that the command line reports as one message, without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the place."""


class NoRoom(UserError):
    """A disk is full, so there is no use in trying to save."""


class Outage(Exception):
    """A service is down or busy. The same command may work later, so its exit status asks a launcher for a restart."""
