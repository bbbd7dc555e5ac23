"""The package's errors, and the one way to print text that came from a file."""


class CheckpointError(Exception):
    """The base of every error that the package raises."""


class UsageError(CheckpointError):
    """The request is wrong, not the checkpoint. The command line exits with 2."""


class Unavailable(CheckpointError):
    """Something that the work needs is not there, which says nothing about the checkpoint."""


def printable(text: object) -> str:
    """`text` with control characters escaped, so that a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def shortened(text: object, width: int = 200) -> str:
    """`printable`, with the middle left out if it is longer than `width`."""
    text = printable(text)
    return text if len(text) <= width else f"{text[: width * 2 // 3 - 3]}...{text[-(width // 3) :]}"
